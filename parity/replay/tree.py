"""The reference's decoder with a KV cache, on any number of branches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxgate.model.gates import HIDDEN, PROJECTED
from voxgate.parity.reference import IDS, Case, Stage
from voxgate.parity.replay.executor import Executor
from voxgate.parity.replay.loaded import Loaded
from voxgate.parity.replay.patch import Patch
from voxgate.parity.replay.trace import digest_rows

_KEPT_WIDENED = 1 << 28  # weights; a decoder this small stays in memory between steps
_KEPT_PROMPT = 1024  # ids
_Seen = dict[str, tuple[Tensor, Tensor]]  # each block's keys and values


@dataclass(frozen=True)
class _Drafted:
    token: int
    ancestors: Tensor
    logits: Tensor


class Tree:
    """Runs all branches' next positions as the rows of one pass. Each row sees only its own ancestors."""

    def __init__(self, case: Case, audio: Tensor) -> None:
        self.case, self.reference, self.audio = case, case.reference, audio
        self.stages = list(self.reference.decoder_stages(case.delay))
        small = sum(weight.numel() for stage in self.stages for weight in stage.module.parameters()) <= _KEPT_WIDENED
        self.loaded = {stage: Loaded(stage, self.reference.loader) for stage in self.stages if small}
        self.seen: _Seen = {}
        self._hidden: list[Tensor] = []  # of each pass
        self._drafted: list[_Drafted] = []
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
        earlier_keys, earlier_values = self.seen[stage.gate]
        self.seen[stage.gate] = torch.cat([earlier_keys, keys], 2), torch.cat([earlier_values, values], 2)
        return attention(qkv[0], *self.seen[stage.gate], attn_mask=mask, scale=kwargs["scale"], enable_gqa=True)

    def _run(self, ids: Tensor, audio: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        """What the head reads."""

        def cached(case: Case, stage: Stage) -> list[Patch]:
            attend = {F.scaled_dot_product_attention: partial(self._attend, stage, mask)}
            return [Patch(attend, kwargs=lambda _: kwargs)] if stage.stack else []

        def load(stage: Stage) -> Loaded:
            return self.loaded.get(stage) or Loaded(stage, self.reference.loader, widened=mask is None)

        return Executor(self.case, {IDS: ids, PROJECTED: audio}, [cached], load).result(self.stages)[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        head = self.reference.head_stage(range(len(hidden)), widened=False)
        return Executor(self.case, {HIDDEN: hidden}).result([head])[0]

    def start(self) -> Tensor:
        """The logits after the prompt. A check starts several searches, so a short prompt is run only once."""
        key, kept = (self.case.prompt, self.case.delay, digest_rows(self.audio)), self.reference.kept.get("prompt")
        if kept and kept[0] == key:
            hidden, self.seen = kept[1], dict(kept[2])
        else:
            hidden = self._run(torch.tensor(self.case.prompt, device=self.audio.device), self.audio, None, {})
            if len(self.case.prompt) <= _KEPT_PROMPT:
                self.reference.kept["prompt"] = key, hidden, dict(self.seen)
        self._hidden = [hidden]
        return self._logits(hidden[-1:])

    def _grown(self, ids: Tensor, ancestors: Tensor) -> Tensor:
        positions = ancestors.sum(1) - 1
        self.positions = torch.cat([self.positions, positions])
        mask = ancestors & (positions[:, None] - self.positions < (self.case.hp.decoder.window or math.inf))
        audio = self.case.rules.audio_at(self.audio, positions)
        kwargs = {"attention_mask": None, "position_embeddings": self.reference.rotation(positions)}
        self._hidden.append(self._run(ids, audio, mask, kwargs))
        return self._logits(self._hidden[-1])

    def grow(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """The logits of the new branches. Each is one of the last branches, and a token."""
        ids = torch.tensor(tokens, device=self.audio.device)
        own = torch.eye(len(ids), dtype=torch.bool, device=ids.device)
        self.ancestors, self._drafted = torch.cat([self.ancestors[list(parents)], own], 1), []
        return self._grown(ids, self.ancestors)

    def follow(self, parent: int, token: int, draft: Sequence[int]) -> Tensor:
        """As `grow` for one branch. The tokens that may come next are run with it, and cost nothing if they do."""
        if not self._drafted or self._drafted[0].token != token:
            ids = torch.tensor([token, *draft], device=self.audio.device)
            chain = torch.ones(len(ids), len(ids), dtype=torch.bool, device=ids.device).tril()
            ancestors = torch.cat([self.ancestors[parent].expand(len(ids), -1), chain], 1)
            logits = self._grown(ids, ancestors)
            self._drafted = list(map(_Drafted, ids.tolist(), ancestors.split(1), logits.split(1)))
        step = self._drafted.pop(0)
        self.ancestors = step.ancestors
        return step.logits

    def hidden_along(self, ancestors: Tensor) -> Tensor:
        """What the head reads at each position of a branch, given its row of `ancestors` at any time."""
        return torch.cat(self._hidden)[: len(ancestors)][ancestors]
