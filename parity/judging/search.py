"""Decode with the reference itself: greedily, or down the near-tie branches that a port may have taken."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import PROJECTED
from voxgate.model.vocabulary import EOS
from voxgate.parity.judging.executor import Executor
from voxgate.parity.judging.trace import digest_rows
from voxgate.parity.judging.wording import Wording
from voxgate.parity.reference.model import IDS, Case, Reference
from voxgate.parity.reference.patch import Patch
from voxgate.parity.reference.stage import Loaded, Stage
from voxgate.support.terminal import progress

BRANCHES = 64
_SPELLINGS = 64  # the best tokens of a step, among which one must go on with a port's text
_KEPT_WIDENED = 1 << 28  # weights; a decoder this small stays in memory between steps
_KEPT_PROMPT = 1024  # ids
_Seen = dict[str, tuple[Tensor, Tensor]]  # each block's keys and values
_STARTS = WeakKeyDictionary[Reference, tuple[object, Tensor, _Seen]]()


class _Tree:
    """Runs all branches' next positions as the rows of one pass. Each row sees only its own ancestors."""

    def __init__(self, case: Case, audio: Tensor) -> None:
        self.case, self.reference, self.audio = case, case.reference, audio
        self.stages = list(self.reference.decoder_stages(case.delay))
        small = sum(weight.numel() for stage in self.stages for weight in stage.module.parameters()) <= _KEPT_WIDENED
        self.loaded = {stage: Loaded(stage, self.reference.loader) for stage in self.stages if small}
        self.seen: _Seen = {}
        self.positions = torch.arange(len(case.prompt), device=audio.device)
        self.ancestors = torch.ones(1, len(case.prompt), dtype=torch.bool, device=audio.device)

    def _attend(
        self, stage: Stage, mask: Tensor | None, attention: Callable[..., Tensor], *qkv: Tensor, **kwargs: Any
    ) -> Tensor:
        repeats = qkv[1].shape[1] // self.case.hp.decoder.kv_heads
        keys, values = (part[:, ::repeats] for part in qkv[1:])
        if mask is None:
            self.seen[stage.gate] = keys, values
            return attention(*qkv, **kwargs)
        self.seen[stage.gate] = (
            torch.cat([self.seen[stage.gate][0], keys], 2),
            torch.cat([self.seen[stage.gate][1], values], 2),
        )
        return attention(qkv[0], *self.seen[stage.gate], attn_mask=mask, scale=kwargs["scale"], enable_gqa=True)

    def _run(self, ids: Tensor, audio: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        def cached(case: Case, stage: Stage) -> list[Patch]:
            attend = {F.scaled_dot_product_attention: partial(self._attend, stage, mask)}
            return [Patch(attend, kwargs=lambda _: kwargs)] if stage.stack else []

        head = self.reference.head_stage(range(len(ids)) if mask is not None else [len(ids) - 1])

        def load(stage: Stage) -> Loaded:
            return self.loaded.get(stage) or Loaded(stage, self.reference.loader, widened=mask is None)

        return Executor(self.case, {IDS: ids, PROJECTED: audio}, [cached], load).result([*self.stages, head])[0]

    def start(self) -> Tensor:
        """The logits after the prompt. A check starts several searches, so a short prompt is run only once."""
        key, kept = (self.case.prompt, self.case.delay, digest_rows(self.audio)), _STARTS.get(self.reference)
        if kept and kept[0] == key:
            self.seen = dict(kept[2])
            return kept[1]
        logits = self._run(torch.tensor(self.case.prompt, device=self.audio.device), self.audio, None, {})
        if len(self.case.prompt) <= _KEPT_PROMPT:
            _STARTS[self.reference] = key, logits, dict(self.seen)
        return logits

    def grow(self, parents: Tensor, ids: Tensor) -> Tensor:
        position = self.positions[-1:] + 1
        own = torch.eye(len(ids), dtype=torch.bool, device=ids.device)
        self.ancestors = torch.cat([self.ancestors[parents], own], 1)
        self.positions = torch.cat([self.positions, position.expand(len(ids))])
        mask = self.ancestors & (position - self.positions < (self.case.hp.decoder.window or math.inf))
        audio = self.audio[position.expand(len(ids))] if self.case.hp.family.streams else self.audio[:0]
        kwargs = {"attention_mask": None, "position_embeddings": self.reference.rotation(position.expand(len(ids)))}
        return self._run(ids, audio, mask, kwargs)


def greedy(case: Case, audio: Tensor, count: int, start: Sequence[int] = ()) -> list[int]:
    """Up to `count` tokens, which begin with `start`. A Realtime model goes on through EOS."""
    tree = _Tree(case, audio)
    logits, tokens = tree.start(), list[int]()
    with progress("Reference decoding", count, "tokens") as advance:
        while True:
            tokens.append(start[len(tokens)] if len(tokens) < len(start) else int(logits.argmax()))
            if len(tokens) >= count or (tokens[-1] == EOS and not case.hp.family.streams):
                return tokens
            parent, token = torch.tensor([[0], tokens[-1:]], device=audio.device)
            logits = tree.grow(parent, token)
            advance(1)


@dataclass(frozen=True)
class Spelling:
    tokens: list[int]  # that spell the text, or as much of it as any branch could
    complete: bool
    exhaustive: bool  # whether every branch was followed


def spelling_path(
    case: Case, audio: Tensor, wording: Wording, chosen: Mapping[int, int], widest_lead: float, branches: int
) -> Spelling:
    """The likeliest tokens that spell a port's text, given the ones that it is known to have `chosen`."""
    tree = _Tree(case, audio)
    logits, exhaustive = tree.start(), True
    alive: list[tuple[float, list[int], bytes]] = [(0.0, [], b"")]  # the sum of its leads, its tokens, their bytes
    best: tuple[float, list[int]] = (math.inf, [])
    with progress("Following the port's text", None, "tokens") as advance:
        for step in range(wording.most_tokens):
            behind = logits.amax(1, keepdim=True) - logits
            if step in chosen:
                leads, ids = behind[:, [chosen[step]]], torch.full((len(alive), 1), chosen[step])
            else:
                leads, ids = behind.topk(_SPELLINGS, largest=False)
                exhaustive &= bool((leads[:, -1] > widest_lead).all())
            options = []
            for parent, (total, tokens, spelled) in enumerate(alive):
                for lead, token in zip(leads[parent].tolist(), ids[parent].tolist(), strict=True):
                    longer = spelled + wording.piece(token)
                    if lead > widest_lead and step not in chosen:
                        break
                    if wording.is_ended_by(token, step + 1, longer):
                        best = min(best, (total + lead, [*tokens, token]))
                    if wording.goes_on_after(token, step + 1, longer):
                        options.append((total + lead, parent, token, longer))
            options = sorted(option for option in options if option[0] < best[0])
            exhaustive &= len(options) <= branches
            if not (options := options[:branches]):
                break
            alive = [(total, [*alive[parent][1], token], spelled) for total, parent, token, spelled in options]
            parents, next_ids = (torch.tensor([option[n] for option in options], device=audio.device) for n in (1, 2))
            logits = tree.grow(parents, next_ids)
            advance(1)
    return Spelling(best[1] or alive[0][1], bool(best[1]), exhaustive)


@dataclass(frozen=True)
class Guess:
    tokens: list[int]
    strays: list[int]  # the steps at which it took another token than the best
    closest_dropped: dict[int, float]  # by dumped step: how far behind, in logits, the best branch left out was
    errors: dict[int, float]  # by dumped step: the distance of its logits from the port's


def likeliest_path(case: Case, audio: Tensor, dumped: Mapping[int, Tensor], widest_lead: float, branches: int) -> Guess:
    """The tokens that best explain a port's logits at some steps. This only proposes; the gates then judge."""
    tree, paths = _Tree(case, audio), torch.empty(1, 0, dtype=torch.long, device=audio.device)
    logits, leads = tree.start(), paths.float()
    dropped, closest, errors = math.inf, {}, {}
    with progress("Following the port's tokens", max(dumped), "steps") as advance:
        for step in range(max(dumped) + 1):
            if step in dumped:
                closest[step] = dropped
                error, parents = (logits - dumped[step]).double().norm(dim=1).min(0, keepdim=True)
                errors[step] = float(error)
                ids, lead = dumped[step].argmax()[None], leads.new_zeros(1)
            else:
                behind = logits.amax(1, keepdim=True) - logits
                total = (leads.sum(1, keepdim=True) + behind).masked_fill_(behind > widest_lead, math.inf)
                ranked, order = total.flatten().topk(branches + 1, largest=False)
                dropped, order = min(dropped, float(ranked[-1])), order[:-1][ranked[:-1].isfinite()]
                parents, ids, lead = order // logits.shape[1], order % logits.shape[1], behind.flatten()[order]
            paths, leads = torch.cat([paths[parents], ids[:, None]], 1), torch.cat([leads[parents], lead[:, None]], 1)
            if step < max(dumped):
                logits = tree.grow(parents, ids)
                advance(1)
    return Guess(paths[0].tolist(), leads[0].nonzero().flatten().tolist(), closest, errors)
