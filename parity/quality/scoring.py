"""From what a file said on each clip to its row of figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from voxgate.parity.quality import rates
from voxgate.parity.quality.options import CompareOptions
from voxgate.parity.quality.rates import Errors, Normaliser
from voxgate.parity.quality.result import ClipDifference, FileResult, Identity
from voxgate.parity.quality.tasks import Said

_WORST_CLIPS = 5
_RAN_AWAY = ("repetition", "budget")


@dataclass(frozen=True)
class Clip:
    """As the source heard it. Its texts are normalised."""

    name: str
    seconds: float
    text: str
    stop_reason: str
    reference: str | None


def against_references(clips: Sequence[Clip], texts: Sequence[str]) -> list[Errors]:
    pairs = zip(clips, texts, strict=True)
    return [Errors.between(clip.reference, text) for clip, text in pairs if clip.reference is not None]


def _change(found: Sequence[Errors], own: Sequence[Errors]) -> tuple[float | None, tuple[float, float] | None]:
    """In word error rate, with each clip's two counts resampled together."""
    if not found:
        return None, None
    more = [file.wrong_words - source.wrong_words for file, source in zip(found, own, strict=True)]
    return rates.word_rate(found) - rates.word_rate(own), rates.interval(more, [clip.words for clip in own])


@dataclass(frozen=True)
class Scorer:
    options: CompareOptions
    normalise: Normaliser
    clips: Sequence[Clip]
    source_errors: Sequence[Errors]  # against the references

    def score(self, identities: Sequence[Identity], said: Callable[[int], Said]) -> FileResult:
        """`said` gives the file's result on each clip, by its number."""
        texts, divergences, ran_away, same_top1 = [], [], [], 0
        for result in map(said, range(len(self.clips))):
            texts.append(self.normalise(result.text))
            divergences.append(np.array(result.divergences))
            ran_away.append(result.stop_reason in _RAN_AWAY)
            same_top1 += result.same_top1
        # A file that gives NaN is as far off as can be.
        steps = np.nan_to_num(np.concatenate(divergences).astype(float), nan=1e30, posinf=1e30)
        errors = [Errors.between(clip.text, text) for clip, text in zip(self.clips, texts, strict=True)]
        changed = {n: self.clips[n] for n, found in enumerate(errors) if found.wrong_words}
        worst = sorted(changed, key=lambda n: -errors[n].wrong_words)[:_WORST_CLIPS]
        referenced = against_references(self.clips, texts)
        change, change_interval = _change(referenced, self.source_errors)
        wer, kl_mean = rates.word_rate(errors), float(steps.mean())
        bounds = {"--max-wer": (wer, self.options.max_wer), "--max-kl": (kl_mean, self.options.max_kl)}
        main, *mmproj = identities
        return FileResult(
            name=main.name,
            bytes=sum(identity.bytes for identity in identities),
            sha256=main.sha256,
            mmproj=next(iter(mmproj), None),
            wer=wer,
            wer_interval=rates.interval([clip.wrong_words for clip in errors], [clip.words for clip in errors]),
            cer=rates.character_rate(errors),
            reference_wer=rates.word_rate(referenced) if referenced else None,
            reference_cer=rates.character_rate(referenced) if referenced else None,
            reference_wer_change=change,
            reference_wer_change_interval=change_interval,
            kl_mean=kl_mean,
            kl_p99=float(np.quantile(steps, 0.99)),
            top1=same_top1 / len(steps),
            changed_clips=[clip.name for clip in changed.values()],
            empty_clips=[clip.name for n, clip in changed.items() if not texts[n]],
            looping_clips=[
                clip.name
                for n, clip in changed.items()
                if rates.loops(texts[n], clip.text) or (ran_away[n] and clip.stop_reason not in _RAN_AWAY)
            ],
            worst_clips=[
                ClipDifference(
                    changed[n].name, errors[n].wrong_words, rates.word_differences(changed[n].text, texts[n])
                )
                for n in worst
            ],
            breaches=[option for option, (found, most) in bounds.items() if most is not None and found > most],
        )
