"""Faults that are a wrong number. Each kind takes a random generator and a source, and gives a plant."""

from copy import deepcopy
from dataclasses import replace

import torch
from transformers import VoxtralRealtimeFeatureExtractor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.generated import places
from tests.generated.block import within
from tests.generated.identities import with_identities
from tests.generated.places import count, in_blocks, in_norms, log_uniform, signed_count
from tests.generated.plants import Answer, Plant
from voxgate.model.catalog import POSITIONS
from voxgate.model.gates import MEL
from voxgate.model.hparams import DELAYS, FRAMES_PER_TOKEN

MEL_FLOOR, MEL_OFFSET, MEL_SCALE = 8, 4, 4
SECONDS_PAST_WINDOW = {"enc": 16, "dec": 26}


def _rope_place(random, source):
    return places.some_blocks(random, source.hp, places.rope_sides(source.hp))


def _speech_rows(source, side):
    rows_per_token = FRAMES_PER_TOKEN if side == "enc" else 1
    return range(source.speech.start * rows_per_token, source.speech.stop * rows_per_token)


def rope_theta(random, source):
    place, theta = _rope_place(random, source), log_uniform(random, 1e3, 1e9)

    def edit(block):
        config = deepcopy(block.rotary.config)
        config.rope_parameters["rope_theta"] = theta
        block.rotary = type(block.rotary)(config)

    return in_blocks(source, place, f"theta {theta:.4g}", edit, [Answer(f"{place.side}-rope-theta", theta)])


def rope_scale(random, source):
    place, factor = _rope_place(random, source), log_uniform(random, 0.1, 8)

    def edit(block):
        block.positions = lambda rows: rows * factor

    answers = [Answer(f"{place.side}-rope-scale", factor)]
    return in_blocks(source, place, f"positions times {factor:.4g}", edit, answers)


def position_offset(random, source):
    place, offset = _rope_place(random, source), signed_count(random, 64)
    first = random.choice(_speech_rows(source, place.side)[1:])

    def edit(block):
        block.positions = lambda rows: torch.where(rows >= first, rows + offset, rows)

    answers = [Answer(f"{place.side}-position-offset", offset)]
    return in_blocks(source, place, f"positions {offset:+} from row {first}", edit, answers, first_row=first)


def query_position_offset(random, source):
    place, offset = _rope_place(random, source), signed_count(random, 32)

    def edit(block):
        unrotated = []

        def rotate_elsewhere(_, operands):
            queries = unrotated.pop().unflatten(2, (-1, block.stack.head_dim)).transpose(1, 2)
            positions = torch.arange(queries.shape[2]) + offset
            rotated, _ = apply_rotary_pos_emb(queries, queries, *block.rotary(queries, positions[None]))
            return rotated, *operands[1:]

        block.q.register_forward_hook(lambda _, __, queries: unrotated.append(queries))
        block.mixer.register_forward_pre_hook(rotate_elsewhere)

    answers = [Answer(f"{place.side}-query-position-offset", offset)]
    return in_blocks(source, place, f"queries' positions {offset:+}", edit, answers)


def norm_eps(random, source):
    place = places.some_norms(random, source.hp)
    eps = random.choice([1e-6, 1e-12, log_uniform(random, 5e-5, 1e-2)])

    def edit(norm):
        setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", eps)

    answers = [Answer(f"{place.side}-norm-eps", eps, under=1e-7 if eps < 1e-7 else None)]
    return in_norms(source, place, f"epsilon {eps:.3g}", edit, answers, may_be_faint=True)


def _scores_scaled(source, place, scale, answer):
    def edit(block):
        block.attention.scaling = scale

    answers = with_identities(source.hp, [answer], place)
    return in_blocks(source, place, f"attention scale {scale:.4g}", edit, answers)


def attention_scale(random, source):
    place = places.some_blocks(random, source.hp)
    scale = log_uniform(random, 0.2, 5) * place.stack.head_dim**-0.5
    return _scores_scaled(source, place, scale, Answer(f"{place.side}-attention-scale", scale))


def query_unscaled(random, source):
    place = places.some_blocks(random, source.hp)
    return _scores_scaled(source, place, 1.0, Answer(f"{place.side}-query-unscaled"))


def query_scaled_twice(random, source):
    place = places.some_blocks(random, source.hp)
    return _scores_scaled(source, place, 1 / place.stack.head_dim, Answer(f"{place.side}-query-scaled-twice"))


def _window(source, place, window, cause):
    def edit(block):
        block.visible = within(window)

    answers = [Answer(f"{place.side}-{cause}", window)]
    return in_blocks(source, place, f"window {window}", edit, answers, first_row=min(window, place.stack.window))


def _past_the_window(source, side):
    return replace(source, seconds=SECONDS_PAST_WINDOW[side])


def window_too_narrow(random, source):
    place = places.some_blocks(random, source.hp)
    window = random.randrange(2, place.stack.window)
    if window >= _speech_rows(source, place.side).stop:
        source = _past_the_window(source, place.side)
    return _window(source, place, window, "window-too-narrow")


def window_too_wide(random, source):
    """Still shorter than the clip, or it would be no window at all."""

    def room(side):
        rows = _speech_rows(_past_the_window(source, side), side).stop
        return rows - places.stack_of(source.hp, side).window

    place = places.some_blocks(random, source.hp, [side for side in places.SIDES if room(side) > 0])
    window = place.stack.window + count(random, 1, room(place.side))
    return _window(_past_the_window(source, place.side), place, window, "window-too-wide")


def positions_shifted(random, source):
    shift = signed_count(random, 200)

    def edit(port):
        table = port.tensor(POSITIONS)
        table.copy_(table.roll(-shift, 0))

    answers = [Answer("enc-positions-shifted", shift, POSITIONS, weight_optional=True)]
    answers.append(replace(answers[0], value=shift % source.hp.encoder.positions, by_identity=True))
    return Plant(source, f"position table read at {shift:+}", edit, "enc.block.0.out", answers)


def stale_delay(random, source):
    place = places.some_blocks(random, source.hp, ["dec"])
    delay = random.choice([delay for delay in DELAYS if delay != source.hp.delay])

    def edit(block):
        block.delay = delay

    return in_blocks(source, place, f"delay {delay}", edit, [Answer("ada-stale-delay", delay)])


def _logarithms(mel):
    return mel * MEL_SCALE - MEL_OFFSET


def mel_floor(random, source):
    depth = random.uniform(4, 10)

    def edit(port):
        # Both extractors fix the depth. Realtime's takes the maximum as a setting, which moves the floor as well.
        maximum = port.hp.mel_max or _logarithms(port.log_mel()).max().item()
        moved = maximum + MEL_FLOOR - depth
        port.extractor = VoxtralRealtimeFeatureExtractor(feature_size=port.hp.mels, global_log_mel_max=moved)

    return Plant(source, f"mel floored at {depth:.4g}", edit, MEL, [Answer("mel-floor", depth)])


def _mel_normalised(source, offset, scale, answer):
    def edit(port):
        port.row_edits[MEL] = lambda mel: (_logarithms(mel) + offset) / scale

    return Plant(source, f"mel as (log + {offset:.4g}) / {scale:.4g}", edit, MEL, [answer])


def mel_offset(random, source):
    offset = random.uniform(1, 8)
    return _mel_normalised(source, offset, MEL_SCALE, Answer("mel-offset", offset))


def mel_scale(random, source):
    scale = log_uniform(random, 1, 10)
    return _mel_normalised(source, MEL_OFFSET, scale, Answer("mel-scale", scale))


def kinds(hp):
    found = {
        "rope-theta": rope_theta,
        "rope-scale": rope_scale,
        "position-offset": position_offset,
        "query-position-offset": query_position_offset,
        "norm-eps": norm_eps,
        "attention-scale": attention_scale,
        "query-unscaled": query_unscaled,
        "query-scaled-twice": query_scaled_twice,
        "mel-floor": mel_floor,
        "mel-offset": mel_offset,
        "mel-scale": mel_scale,
    }
    if not hp.family.streams:
        return found | {"enc-positions-shifted": positions_shifted}
    return found | {
        "window-too-narrow": window_too_narrow,
        "window-too-wide": window_too_wide,
        "ada-stale-delay": stale_delay,
    }
