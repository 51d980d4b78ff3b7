"""For each number in the policy, an example on plain values that holds only near that number."""

from types import SimpleNamespace as Stub
from unittest import mock

import numpy as np
import pytest
import torch

from voxgate.fixtures.shapes import SHAPES
from voxgate.model.arithmetic import Arithmetic
from voxgate.model.gates import ENCODED, Graph, Side
from voxgate.parity import policy
from voxgate.parity.catalogue.registry import FAULTS
from voxgate.parity.explain import coarser, naming, screening, signatures, skipped_blocks
from voxgate.parity.explain.signatures import Estimate
from voxgate.parity.family_rules import rules_for
from voxgate.parity.measure import (
    Choice,
    Comparison,
    Limits,
    choices,
    decoding,
    first_departure,
    head,
    isolating,
    sweep,
)
from voxgate.parity.measure.deviation import Baseline
from voxgate.parity.measure.distances import distance, row_errors
from voxgate.parity.measure.limits import is_steady
from voxgate.parity.replay import Hypothesis, ggml_imitation, imitation, rounding
from voxgate.parity.result import Distance
from voxgate.parity.symbols.ending import ending_of
from voxgate.request import Request

HP = SHAPES["wide-2507"]
ROWS = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
BF16 = Hypothesis(Arithmetic.parse("bf16"))
FORM = FAULTS["mel-natural-log"].forms[0]


def turns_at(value, holds):
    """Whether the answer differs between a tenth below this value and a tenth above it."""
    return bool(holds(0.9 * value)) != bool(holds(1.1 * value))


def off_by(tensor=0.0, row=0.0):
    return Distance(tensor, row, 0, 0)


def moved(errors):
    """The rows with these errors, each at a right angle to its row."""
    across = torch.stack([-ROWS[:, 1::2], ROWS[:, ::2]], 2).flatten(1)
    return ROWS + torch.as_tensor(errors).reshape(-1, 1) * across


def compared(rows, limits=None, imitations=()):
    at = Comparison(rows, Baseline(ROWS), (8, 8), distance(rows, ROWS), limits)
    return at if limits else at.widened(imitations)


def only_one_row(error, others=0):
    return moved([others] * 7 + [error])


def steady_at(longest_side):
    corners = [0, 0], [longest_side, 0], [longest_side / 2, (1 - longest_side**2 / 4) ** 0.5]
    return is_steady([Stub(sample=torch.tensor(corner, dtype=torch.float)) for corner in corners])


def a_block_that_adds(share):
    """A replayer for one block, and the region and the stage of that block."""
    block = Stub(gate="out", inputs=["in"], side=Side.ENCODER)
    segment, trace = Stub(stages=[block], whole_blocks=[block]), {"out": ROWS, "in": (1 - share) * ROWS}
    region = Stub(gate=Graph(HP)["enc.block.0.out"], since=0)
    return Stub(segment=lambda _: segment, trace=trace, declared=BF16), region, block


def ending(tokens, stated=None, cap=None):
    candidate = Stub(dump=Stub(sidecar=lambda _: {"stop_reason": stated}), request=Request(max_tokens=cap))
    return ending_of(tokens, candidate, None, 0, None)


def sample_of(signature):
    clean = ROWS.double()
    return signatures.GateSample("g", signatures.Replays(clean, clean, [clean], {FORM: clean * (1 + signature)}))


def imitated_f16_sums_over_real_ones():
    x, weight = torch.randn(2, 64, 512, generator=torch.Generator().manual_seed(1))
    real, imitated = (
        ggml_imitation.product_in_f16_lanes(seed, torch.nn.functional.linear, x, weight) for seed in (None, 0)
    )
    return float((imitated - x @ weight.T).norm() / (real - x @ weight.T).norm())


def imitated_resamplers_gain():
    case = Stub(original=(np.ones((9, 1)), 48000), samples=np.ones(3), padded=torch.ones(3), rules=rules_for(HP))
    return float(imitation._barely_good_resampler(0, case).around(lambda samples: samples, torch.ones(3))[0])


def goes_on_from(rows):
    judging = Stub(replayer=Stub(case=Stub(rules=rules_for(HP), prompt=[])))
    return sweep._Sweep._can_go_on_from(judging, Graph(HP)[ENCODED], rows, 2000)


def is_pooled(error_as_first_chunks):
    exact = torch.cat([ROWS / (1 + error_as_first_chunks)] * 2)
    replayer = Stub(exact_output=lambda _: exact, replay=lambda *_: [ROWS], declared=BF16)
    return sweep._Sweep._is_pooled(Stub(replayer=replayer), Stub(gate=Graph(HP)[ENCODED]), ROWS, 16)


def near_tie_margin(moved):
    clean = torch.arange(1000.0)[None] / 1000
    imitated = clean + moved * (clean < clean.max())
    return float(choices.near_tie_margins(clean, [imitated], clean.topk(9).indices))


def rivals():
    case = Stub(head=lambda _: None, reference=None)
    with mock.patch.object(choices.Executor, "result", return_value=[ROWS[:1]]):
        return len(choices.token_choices(case, BF16, [ROWS], [0])[0].likeliest) - 1


def loses(total):
    return first_departure([Choice(n, (99,), total / 4, 1, ()) for n in range(4)]) is not None


def from_the_head(spread):
    at = compared(spread * ROWS, Limits(1, 1))
    with mock.patch.object(head, "_nearest_possible", lambda _, logits: logits):
        return head.could_come_from_the_head(None, at)


def screened_blocks():
    regions = [Stub(gate=Stub(name=n), blocks=[Stub(side=Side.ENCODER, host=n)]) for n in range(20)]
    measured = Stub(regions=regions, replayer=Stub(segment=lambda region: region))
    with mock.patch.object(screening.blame, "wrong_inputs", return_value=[]):
        return len(list(screening.screened(measured, Stub(by_gate=range(20)))))


def is_proved(likeness, by_chance):
    return coarser.is_beyond_chance(likeness, lambda: torch.tensor([by_chance]))


def could_hide(share, limits):
    return skipped_blocks._could_hide(*a_block_that_adds(share), limits)


EXAMPLES = {
    "TENSOR_FLOOR": lambda: turns_at(2e-5, lambda x: compared(moved(x)).holds),
    "ROW_FLOOR": lambda: turns_at(1e-3, lambda x: compared(only_one_row(x)).bounds[1].share <= 1),
    "MARGIN": lambda: turns_at(0.03, lambda x: compared(moved(x), imitations=[moved(0.01)]).holds),
    "ROW_MARGIN": lambda: turns_at(
        0.06, lambda x: compared(only_one_row(x), imitations=[moved([1] + [0.01] * 7)]).holds
    ),
    "LEAST_TREND": lambda: turns_at(0.005, lambda x: compared((1 + x) * ROWS, imitations=[moved(0.01)]).holds),
    "MOST_IMITATIONS": lambda: len(BF16.imitations) == 18,
    "ODDS": lambda: turns_at(1e3, lambda x: compared(moved(x / 1e4), imitations=[moved(1e-4)] * 2).may_be_chance),
    "STEADY": lambda: turns_at(1.1, lambda x: steady_at(max(x, 1))) and steady_at(1.09),
    "IMITATIONS": lambda: len(BF16.variations) == 1 + 3,
    "DITHER": lambda: turns_at(0.03, lambda x: (rounding.factors.__wrapped__(0, 1000) - 1).abs().max() < x),
    "SMALL_ROW": lambda: turns_at(
        0.1, lambda x: row_errors(torch.eye(4, 3) + 1e-3 * torch.eye(1, 3), torch.eye(4, 3))[3] < x
    ),
    "F16_ERROR": lambda: 0.75 < imitated_f16_sums_over_real_ones() < 1.33,
    "RESAMPLER_ERROR": lambda: turns_at(0.01, lambda x: imitated_resamplers_gain() < 1 + x),
    "ABSURD": lambda: turns_at(1000, lambda x: sweep.is_absurd(x * ROWS, ROWS)),
    "LONGEST": lambda: turns_at(6000, goes_on_from),
    "CLEARLY_CLOSER": lambda: turns_at(0.8, lambda x: sweep.is_in_pairs(error_in_halves=1, error_in_pairs=x)),
    "GROSS_ERROR": lambda: turns_at(0.1, is_pooled),
    "WELL_UNDER": lambda: turns_at(5e-6, lambda x: isolating.agrees(off_by(tensor=x))),
    "CLEAR_INFLUENCE": lambda: turns_at(
        0.16, lambda x: isolating._suffices(*a_block_that_adds(x)[:2], compared(ROWS, Limits(0.01, 0.01)))
    ),
    "AS_CLOSE": lambda: turns_at(3, lambda x: decoding.is_as_close({0: 1, 8: x})),
    "RIVAL_TOKENS": lambda: rivals() == 8,
    "NEAR_TIE": lambda: turns_at(0.06, lambda x: near_tie_margin(0.01) < x),
    "LOST_TIES": lambda: turns_at(1, loses),
    "HEAD_SPREAD": lambda: turns_at(4, from_the_head) and turns_at(1 / 4, from_the_head),
    "ENDLESS": lambda: turns_at(256, lambda x: ending([1500] * int(x), stated="repetition").fault),
    "FEWEST_REPEATS": lambda: [bool(ending([9] + [1500] * n).fault.cause) for n in (3, 4)] == [False, True],
    "KNOWN_GUARD": lambda: [n for n in range(2, 30) if ending([1500] * n, cap=n).open_question] == [11],
    "NOISE_SAMPLES": lambda: len(signatures.variations(BF16, [])) == 1 + 6,
    "FLOAT32_NOISE": lambda: turns_at(1e-7, lambda x: sample_of(0).clean_energy < len(ROWS) / x**2),
    "SMALLEST_SIGNATURE": lambda: turns_at(3e-7, lambda x: signatures.estimate([sample_of(x)], {FORM: 1}).spread < 1e9),
    "WIDEST_SPREAD": lambda: turns_at(0.15, lambda x: Estimate(1.1, x, 1).verdict == "present"),
    "PRESENT_SIGMAS": lambda: turns_at(6, lambda x: Estimate(x * 0.14, 0.14, 1).verdict == "present"),
    "PRESENT_WITHIN": lambda: turns_at(0.2, lambda x: Estimate(1 + x, 0, 1).verdict == "present"),
    "ABSENT_SIGMAS": lambda: turns_at(5, lambda x: Estimate(0, 1 / x, 1).verdict == "absent"),
    "HALFWAY": lambda: turns_at(0.5, lambda x: Estimate(1 - x, 0.01, 1).verdict == "absent"),
    "SCREENED_BLOCKS": lambda: screened_blocks() == 4,
    "NOISE_SLACK": lambda: turns_at(
        0.015, lambda x: naming.is_only_noise(compared(moved(x), Limits(0.03, 1, 0.01)), 1)
    ),
    "LEAST_REDUCTION": lambda: turns_at(
        1e-5, lambda x: naming.is_only_noise(compared(moved(x), Limits(2e-5, 1)), 5e-5)
    ),
    "LEAST_LIKENESS": lambda: turns_at(0.3, lambda x: is_proved(x, by_chance=0.0)),
    "SIGNIFICANT_LIKENESS": lambda: turns_at(0.5, lambda x: is_proved(x, by_chance=0.1)),
    "SAME_ROUNDING": lambda: turns_at(0.9, lambda x: is_proved(x, by_chance=0.5)),
    "NARROW_LIMIT": lambda: turns_at(1e-3, lambda x: could_hide(0, Limits(x, x))),
    "SAFE_INFLUENCE": lambda: turns_at(0.04, lambda x: could_hide(x, Limits(0.01, 0.01))),
}
NUMBERS = [name for name in vars(policy) if name.isupper()]


@pytest.mark.parametrize("name", NUMBERS)
def test_its_example_holds(name):
    assert EXAMPLES[name]()


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("name", NUMBERS)
def test_its_example_notices_another_value(name, factor, monkeypatch):
    value = getattr(policy, name)
    monkeypatch.setattr(policy, name, int(value * factor) if type(value) is int and value > 1 else value * factor)
    assert not EXAMPLES[name]()
