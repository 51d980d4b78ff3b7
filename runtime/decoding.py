"""The one way to decode. A pass reads the weights once, for any number of recordings and of drafted positions."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from voxgate.runtime.model import Model, Step

T = TypeVar("T")
Run = Generator[Step, list[int], T]  # asks for one step after another, is sent its tokens, and returns a T
Replies = dict[int, list[int] | None]  # by run; None starts it
Advance = Callable[[Model, Sequence[Step]], list[list[int]]]


def verified(step: Step, picks: list[int]) -> list[int]:
    """The picks up to the first that the draft missed. The positions after it were fed a wrong token."""
    right = next((n for n, guess in enumerate(step.draft) if guess != picks[n]), len(step.draft))
    step.past.rewind(len(step.draft) - right)
    return picks[: right + 1]


def _predictions(step: Step) -> int:
    return len(step.draft) + 1 if step.predicts else 0


def predicting_rows(model: Model, steps: Sequence[Step]) -> Tensor:
    """Run the decoder, and return what the head reads for each token to come."""
    hidden = model.dec(steps)
    return torch.cat([rows[len(rows) - _predictions(step) :] for rows, step in zip(hidden, steps, strict=True)])


def greedily(model: Model, steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the tokens that plain greedy decoding would have given."""
    read = predicting_rows(model, steps)
    picks = iter(model.dec.pick(read) if len(read) else ())
    return [verified(step, [next(picks) for _ in range(_predictions(step))]) for step in steps]


def _resume(runs: Sequence[Run[T]], replies: Replies, ended: dict[int, T | Exception]) -> dict[int, Step]:
    """The next step of each run that goes on. The others' results are put in `ended`."""
    steps = {}
    for n, reply in replies.items():
        try:
            steps[n] = next(runs[n]) if reply is None else runs[n].send(reply)
        except StopIteration as end:
            ended[n] = end.value
        except Exception as error:
            ended[n] = error
    return steps


@torch.inference_mode()
def together(model: Model, runs: Sequence[Run[T]], advance: Advance = greedily) -> Iterator[T | Exception]:
    """Each run's result or error, in order, as soon as it and those before it have ended."""
    replies: Replies = dict.fromkeys(range(len(runs)))
    ended: dict[int, T | Exception] = {}
    try:
        for turn in range(len(runs)):
            while turn not in ended:
                steps = _resume(runs, replies, ended)
                replies = dict(zip(steps, advance(model, list(steps.values())), strict=True)) if steps else {}
            yield ended.pop(turn)
    finally:
        for run in runs:  # which may hold a file or a progress bar
            run.close()


def alone(model: Model, run: Run[T], advance: Advance = greedily) -> T:
    (result,) = together(model, [run], advance)
    if isinstance(result, Exception):
        raise result
    return result
