"""From what a file said on each clip to its row of figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxgate.comparison import normalising, rates
from voxgate.comparison.clips import Clip
from voxgate.comparison.options import CompareOptions
from voxgate.comparison.rates import Errors
from voxgate.comparison.result import ClipDifference, FileResult, Identity
from voxgate.comparison.tasks import Heard, Said

_WORST_CLIPS = 5
_RAN_AWAY = ("repetition", "budget")


@dataclass(frozen=True)
class _Outcome:
    """Of one file on one clip."""

    clip: str
    wanted: str  # the source's text, normalised
    found: str  # the file's
    errors: Errors
    is_empty: bool
    loops: bool


def _outcome(name: str, own: Heard, said: Said) -> _Outcome:
    wanted, found = normalising.AGAINST_SOURCE.apply(own.text, said.text)
    ran_away = said.stop_reason in _RAN_AWAY and own.stop_reason not in _RAN_AWAY
    loops = ran_away or rates.loops(said.text, own.text)
    is_empty = bool(wanted) and not found
    if loops and found == wanted:  # a loop of punctuation changes no word, and must not go free
        found = f"{found} [loop]".strip()
    return _Outcome(name, wanted, found, Errors.between(wanted, found), is_empty, loops)


def _change(found: Sequence[Errors], own: Sequence[Errors]) -> tuple[float | None, tuple[float, float] | None]:
    """In word error rate, with each clip's two counts resampled together."""
    if not found:
        return None, None
    more = [file.wrong_words - source.wrong_words for file, source in zip(found, own, strict=True)]
    return rates.word_rate(found) - rates.word_rate(own), rates.interval(more, [clip.words for clip in own])


class Scorer:
    def __init__(self, options: CompareOptions, heard: Mapping[Clip, Heard]) -> None:
        self.options, self.heard = options, heard
        self.source_errors = self._against_references([own.text for own in heard.values()])

    @cached_property
    def reference_normaliser(self) -> normalising.Normaliser:
        return normalising.against_references(self.options.request)

    def _against_references(self, texts: Sequence[str]) -> list[Errors]:
        pairs = ((clip.reference, text) for clip, text in zip(self.heard, texts, strict=True))
        return [
            Errors.between(*self.reference_normaliser.apply(true, text)) for true, text in pairs if true is not None
        ]

    def score(self, identities: Sequence[Identity], results: Iterable[Said]) -> FileResult:
        """`results` are the file's, in the order of the clips."""
        texts, outcomes, divergences, same_top1 = [], [], [], 0
        for (clip, own), said in zip(self.heard.items(), results, strict=True):
            texts.append(said.text)
            outcomes.append(_outcome(clip.name, own, said))
            divergences.append(np.array(said.divergences))
            same_top1 += said.same_top1
        # A file that gives NaN is as far off as can be.
        steps = np.nan_to_num(np.concatenate(divergences).astype(float), nan=1e30, posinf=1e30)
        errors = [outcome.errors for outcome in outcomes]
        changed = [outcome for outcome in outcomes if outcome.errors.wrong_words]
        worst = sorted(changed, key=lambda outcome: -outcome.errors.wrong_words)[:_WORST_CLIPS]
        referenced = self._against_references(texts)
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
            changed_clips=[outcome.clip for outcome in changed],
            empty_clips=[outcome.clip for outcome in changed if outcome.is_empty],
            looping_clips=[outcome.clip for outcome in changed if outcome.loops],
            worst_clips=[
                ClipDifference(one.clip, one.errors.wrong_words, rates.word_differences(one.wanted, one.found))
                for one in worst
            ],
            breaches=[option for option, (found, most) in bounds.items() if most is not None and found > most],
        )
