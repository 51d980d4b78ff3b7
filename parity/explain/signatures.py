"""Whether a port has a fault, from how much of the fault's signature its residual holds.

With residual r and signature s, a = r·s / s·s is near 1 with the fault and near 0 without. Rounding noise
averages out of it, and imitations of that noise say by how much a can stray.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxgate.parity import policy
from voxgate.parity.measure import row_sizes
from voxgate.parity.replay import Form, Hypothesis, Region, Replayer, Variation, strided
from voxgate.parity.result import Screened

_SAMPLED_ROWS = 4096
Mix = dict[Form, float]  # a weighted sum of signatures


@dataclass(frozen=True)
class Replays:
    """The same rows of a region: the port's, the reference's, under imitated rounding, and with each fault."""

    found: Tensor
    clean: Tensor
    imitations: Sequence[Tensor]
    faulty: dict[Form, Tensor]
    stride: int = 1


class GateSample:
    """One gate's residual, noise and signatures, kept as their inner products."""

    def __init__(self, gate: str, replays: Replays) -> None:
        found, clean, imitations, faulty = replays.found, replays.clean, replays.imitations, replays.faulty
        usable = {form: rows for form, rows in faulty.items() if rows.shape == clean.shape and rows.isfinite().all()}
        self.gate, self.size, self.tried = gate, clean.numel(), set(faulty)
        self.noises = list(range(1, 1 + len(imitations)))
        self.index = {form: n for n, form in enumerate(usable, 1 + len(imitations))}
        vectors = torch.stack([found, *imitations, *usable.values()]).sub_(clean)
        # Each row counts by its own noise, so that a few huge rows do not decide alone.
        sizes = row_sizes(clean).float()
        noise = (vectors[self.noises].square().sum(2).mean(0) + (policy.FLOAT32_NOISE * sizes).square()).sqrt()
        self.clean_energy = float((sizes / noise).double().square().sum())
        parts = vectors.div_(noise[:, None]).flatten(1).split(1 << 16, dim=1)
        self.gram = torch.stack([part.double() @ part.double().T for part in parts]).sum(0).cpu().numpy()

    def vector(self, mix: Mix) -> np.ndarray:
        weights = np.zeros(1 + len(self.noises) + len(self.index))
        for form in mix.keys() & self.index.keys():
            weights[self.index[form]] = mix[form]
        return weights


@dataclass(frozen=True)
class Estimate:
    share: float  # a
    spread: float  # its standard deviation under noise alone
    energy: float  # s·s

    @property
    def verdict(self) -> Screened:
        if not self.energy:
            return Screened.NOT_EXERCISED
        is_near_1 = abs(self.share - 1) < policy.PRESENT_WITHIN + 2 * self.spread
        if self.spread <= policy.WIDEST_SPREAD and self.share > policy.PRESENT_SIGMAS * self.spread and is_near_1:
            return Screened.PRESENT
        is_far_from_1 = abs(self.share - 1) > max(policy.HALFWAY, policy.ABSENT_SIGMAS * self.spread)
        return Screened.ABSENT if is_far_from_1 else Screened.CANNOT_TELL

    @property
    def is_clearly_some(self) -> bool:
        """Whether the port has half of the signature or more, of either sign."""
        least = max(policy.HALFWAY, policy.PRESENT_SIGMAS * self.spread)
        return self.spread <= policy.WIDEST_SPREAD and abs(self.share) > least

    @property
    def may_be_some(self) -> bool:
        """Whether more evidence could show that."""
        return bool(self.energy) and abs(self.share) + 2 * self.spread > policy.HALFWAY

    @property
    def explained(self) -> float:
        """How much smaller the squared residual is without the signature."""
        return (2 * self.share - 1) * self.energy


def estimate(samples: Sequence[GateSample], direction: Mix, known: Sequence[Form] = ()) -> Estimate:
    """Project on `direction` what is left of the residual after the `known` faults, pooled over the samples."""
    along = energy = variance = size = 0.0
    for sample in samples:
        gram, signature = sample.gram, sample.vector(direction)
        if not direction.keys() & sample.tried or (own := signature @ gram @ signature) <= 0:
            continue
        residual = -sample.vector(dict.fromkeys(known, 1))
        residual[0] = 1
        shared = residual @ gram @ signature
        rest = max(residual @ gram @ residual - shared**2 / own, 0)
        # A port may be noisier than the imitations. That widens the spread here, and never a limit.
        excess = max(1, rest / (gram.diagonal()[sample.noises].mean() or math.inf))
        variance += max(excess * np.mean((gram[sample.noises] @ signature) ** 2), rest * own / sample.size)
        along, energy, size = along + shared, energy + own, size + sample.clean_energy
    if not energy:
        return Estimate(0, math.inf, 0)
    resolvable = energy > policy.SMALLEST_SIGNATURE**2 * size
    return Estimate(along / energy, math.sqrt(variance) / energy if resolvable else math.inf, energy)


def stride_for(found: Tensor) -> int:
    """Evidence is taken from a sample of the rows, which bounds the memory that many replays need."""
    return len(found) // _SAMPLED_ROWS + 1 | 1  # odd, to meet each of a token's frames


def variations(hypothesis: Hypothesis, forms: Sequence[Form]) -> list[Variation]:
    """The exact one, the noises, and one with each further form."""
    noises = [hypothesis.imitated(seed) for seed in range(policy.NOISE_SAMPLES)]
    return [hypothesis.exact, *noises, *(hypothesis.with_forms(form).exact for form in forms)]


def replays(replayer: Replayer, region: Region, hypothesis: Hypothesis, forms: Sequence[Form]) -> Replays:
    found = replayer.found(region)
    stride = 1 if region.has_wrong_length else stride_for(found)
    clean, *outputs = replayer.under(hypothesis, region).replay(region, variations(hypothesis, forms), stride)
    signatures = dict(zip(forms, outputs[policy.NOISE_SAMPLES :], strict=True))
    return Replays(strided(stride, found), clean, outputs[: policy.NOISE_SAMPLES], signatures, stride)


def sample(replayer: Replayer, region: Region, hypothesis: Hypothesis, forms: Sequence[Form]) -> GateSample:
    """What is left of the region under this hypothesis, beside the signature of each further form."""
    return GateSample(region.gate.name, replays(replayer, region, hypothesis, forms))


def suspects(
    samples: Sequence[GateSample], best: Form, rivals: Sequence[Form], known: Sequence[Form] = ()
) -> list[Form]:
    """The best form, and any rivals with another fault or tensor that these samples cannot rule out."""
    forms = [best]
    for rival in rivals:
        is_news = rival.place != best.place and all((rival.fault, rival.weight) != (f.fault, f.weight) for f in forms)
        if is_news and estimate(samples, {rival: 1}, known).verdict is Screened.PRESENT:
            apart = estimate(samples, {best: 1, rival: -1}, [*known, rival])
            if apart.share < 4 * apart.spread:
                forms.append(rival)
    return forms
