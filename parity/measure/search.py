"""Decode with the reference itself, to find the tokens of a port that dumps none.

A right port may take the other side of a near-tie, so both searches follow a beam of branches, ranked by the sum of the
margins that they lose by. One keeps the branches that spell the port's text. The other keeps, at each step whose logits
were dumped, the branch whose logits are nearest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxgate.model.vocabulary import EOS
from voxgate.parity.measure.port_text import PortText
from voxgate.parity.reference import Case
from voxgate.parity.replay.region import centred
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
            if len(tokens) >= count or (tokens[-1] == EOS and not case.rules.token_for_each_audio_row):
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
    case: Case, audio: Tensor, port_text: PortText, chosen: Mapping[int, int], widest_margin: float, branches: int
) -> Spelling:
    """The likeliest tokens that spell a port's text, given the ones that it is known to have `chosen`."""
    tree = Tree(case, audio)
    logits, exhaustive = tree.start(), True
    alive: list[tuple[float, list[int], bytes]] = [(0.0, [], b"")]  # the sum of its margins, its tokens, their bytes
    best: tuple[float, list[int]] = (math.inf, [])
    best_branch = None
    with progress("Following the port's text", None, "tokens") as advance:
        for step in range(port_text.most_tokens):
            behind = logits.amax(1, keepdim=True) - logits
            if step in chosen:
                margins, ids = behind[:, [chosen[step]]], torch.full((len(alive), 1), chosen[step])
            else:
                margins, ids = behind.topk(_SPELLINGS, largest=False)
                exhaustive &= bool((margins[:, -1] > widest_margin).all())
            options = []
            for parent, (total, tokens, spelled) in enumerate(alive):
                for margin, token in zip(margins[parent].tolist(), ids[parent].tolist(), strict=True):
                    path, longer = [*tokens, token], spelled + port_text.piece(token)
                    if margin > widest_margin and step not in chosen:
                        break
                    if port_text.is_ended_by(path, longer):
                        ended = total + margin, path
                        if ended < best:
                            best, best_branch = ended, tree.ancestors[parent]
                    if port_text.goes_on_after(path, longer):
                        options.append((total + margin, parent, token, longer))
            options = sorted(option for option in options if option[0] < best[0])
            exhaustive &= len(options) <= branches
            if not (options := options[:branches]):
                break
            alive = [(total, [*alive[parent][1], token], spelled) for total, parent, token, spelled in options]
            _, parents, next_tokens, spellings = zip(*options, strict=True)
            if branches == 1 and not case.rules.token_for_each_audio_row:  # Realtime's text does not show its pads
                logits = tree.follow(parents[0], next_tokens[0], port_text.usual_tokens_after(spellings[0], _DRAFTED))
            else:
                logits = tree.grow(parents, next_tokens)
            advance(1)
    hidden = None if best_branch is None else tree.hidden_along(best_branch)
    return Spelling(best[1] or alive[0][1], bool(best[1]), exhaustive, hidden)


@dataclass(frozen=True)
class Guess:
    tokens: list[int]
    departures: list[int]  # the steps at which it took another token than the best
    closest_dropped: dict[int, float]  # by dumped step: how far behind, in logits, the best branch left out was
    errors: dict[int, float]  # by dumped step: the distance of its logits from the port's
    hidden: Tensor  # what the head read on the way


def likeliest_path(
    case: Case, audio: Tensor, dumped: Mapping[int, Tensor], widest_margin: float, branches: int
) -> Guess:
    """The tokens that best explain a port's logits at some steps. This only proposes; the gates then judge."""
    tree, paths = Tree(case, audio), torch.empty(1, 0, dtype=torch.long, device=audio.device)
    logits, margins = tree.start(), paths.float()
    dropped, closest, errors = math.inf, {}, {}
    with progress("Following the port's tokens", max(dumped), "steps") as advance:
        for step in range(max(dumped) + 1):
            if step in dumped:
                closest[step] = dropped
                error, parents = centred(logits - dumped[step]).double().norm(dim=1).min(0, keepdim=True)
                errors[step] = float(error)
                ids, margin = dumped[step].argmax()[None], margins.new_zeros(1)
            else:
                behind = logits.amax(1, keepdim=True) - logits
                total = (margins.sum(1, keepdim=True) + behind).masked_fill_(behind > widest_margin, math.inf)
                ranked, order = total.flatten().topk(branches + 1, largest=False)
                dropped, order = min(dropped, float(ranked[-1])), order[:-1][ranked[:-1].isfinite()]
                parents, ids, margin = order // logits.shape[1], order % logits.shape[1], behind.flatten()[order]
            paths = torch.cat([paths[parents], ids[:, None]], 1)
            margins = torch.cat([margins[parents], margin[:, None]], 1)
            if step < max(dumped):
                logits = tree.grow(parents.tolist(), ids.tolist())
                advance(1)
    departures = margins[0].nonzero().flatten().tolist()
    return Guess(paths[0].tolist(), departures, closest, errors, tree.hidden_along(tree.ancestors[parents[0]]))
