"""Decode with the reference itself: greedily, or down the near-tie branches that a port may have taken."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxgate.model.vocabulary import EOS
from voxgate.parity.measure.port_text import Wording
from voxgate.parity.reference.model import Case
from voxgate.parity.replay.tree import Tree
from voxgate.support.terminal import progress

BRANCHES = 64
_SPELLINGS = 64  # the best tokens of a step, among which one must go on with a port's text
_DRAFTED = 31  # tokens of a text, which cost little more than reading the weights


def greedy(case: Case, audio: Tensor, count: int, start: Sequence[int] = ()) -> list[int]:
    """Up to `count` tokens, which begin with `start`. A Realtime model goes on through EOS."""
    tree = Tree(case, audio)
    logits, tokens = tree.start(), list[int]()
    with progress("Reference decoding", count, "tokens") as advance:
        while True:
            tokens.append(start[len(tokens)] if len(tokens) < len(start) else int(logits.argmax()))
            if len(tokens) >= count or (tokens[-1] == EOS and not case.hp.family.streams):
                return tokens
            logits = tree.grow([0], tokens[-1:])
            advance(1)


@dataclass(frozen=True)
class Spelling:
    tokens: list[int]  # that spell the text, or as much of it as any branch could
    complete: bool
    exhaustive: bool  # whether every branch was followed
    hidden: Tensor | None  # what the head read on the way, if it is complete


def spelling_path(
    case: Case, audio: Tensor, wording: Wording, chosen: Mapping[int, int], widest_lead: float, branches: int
) -> Spelling:
    """The likeliest tokens that spell a port's text, given the ones that it is known to have `chosen`."""
    tree = Tree(case, audio)
    logits, exhaustive = tree.start(), True
    alive: list[tuple[float, list[int], bytes]] = [(0.0, [], b"")]  # the sum of its leads, its tokens, their bytes
    best: tuple[float, list[int]] = (math.inf, [])
    best_branch = None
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
                        ended = total + lead, [*tokens, token]
                        if ended < best:
                            best, best_branch = ended, tree.ancestors[parent]
                    if wording.goes_on_after(token, step + 1, longer):
                        options.append((total + lead, parent, token, longer))
            options = sorted(option for option in options if option[0] < best[0])
            exhaustive &= len(options) <= branches
            if not (options := options[:branches]):
                break
            alive = [(total, [*alive[parent][1], token], spelled) for total, parent, token, spelled in options]
            _, parents, next_tokens, spellings = zip(*options, strict=True)
            if branches == 1 and not case.hp.family.streams:  # Realtime's text does not show its pads
                logits = tree.follow(parents[0], next_tokens[0], wording.usual_tokens_after(spellings[0], _DRAFTED))
            else:
                logits = tree.grow(parents, next_tokens)
            advance(1)
    hidden = None if best_branch is None else tree.hidden_along(best_branch)
    return Spelling(best[1] or alive[0][1], bool(best[1]), exhaustive, hidden)


@dataclass(frozen=True)
class Guess:
    tokens: list[int]
    strays: list[int]  # the steps at which it took another token than the best
    closest_dropped: dict[int, float]  # by dumped step: how far behind, in logits, the best branch left out was
    errors: dict[int, float]  # by dumped step: the distance of its logits from the port's
    hidden: Tensor  # what the head read on the way


def likeliest_path(case: Case, audio: Tensor, dumped: Mapping[int, Tensor], widest_lead: float, branches: int) -> Guess:
    """The tokens that best explain a port's logits at some steps. This only proposes; the gates then judge."""
    tree, paths = Tree(case, audio), torch.empty(1, 0, dtype=torch.long, device=audio.device)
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
                logits = tree.grow(parents.tolist(), ids.tolist())
                advance(1)
    strays = leads[0].nonzero().flatten().tolist()
    return Guess(paths[0].tolist(), strays, closest, errors, tree.hidden_along(tree.ancestors[parents[0]]))
