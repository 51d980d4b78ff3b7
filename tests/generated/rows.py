"""Faults in the rows of one gate, which the later stages then read."""

from dataclasses import replace

import numpy as np
import torch

from tests.generated import places
from tests.generated.identities import with_identities
from tests.generated.places import count, in_blocks, signed_count
from tests.generated.plants import Answer, Plant
from voxgate.model.gates import EMBEDDED, ENCODED, MEL, PROJECTED, PROMPT, STEM, Graph
from voxgate.model.hparams import CHUNK_SAMPLES, HOP, TOKEN_SAMPLES


def _gate(random, gates):
    """The blocks of a stack count as one choice, or a deep model would have little else."""
    choices = {}
    for gate in gates:
        choices.setdefault(gate.side if gate.stack else gate.name, []).append(gate)
    return random.choice(random.choice(list(choices.values())))


def _any_gate(random, hp):
    return _gate(random, [gate for gate in Graph(hp) if gate.is_activation and gate.name != EMBEDDED])


def _resizable_gate(random, hp):
    """In 2507, only those that no block reads: a block takes whole chunks."""
    last = (f"enc.block.{hp.encoder.layers - 1}.out", ENCODED, PROJECTED)
    audio_side = [gate for gate in Graph(hp) if gate.side == "enc"]
    return _gate(random, [gate for gate in audio_side if hp.family.streams or gate.name in last])


def _row_in_speech(random, source, gate, margin):
    """Rows of silence are alike, so an edit there would have no one value."""
    start, stop = source.speech.start * gate.rows_per_token, source.speech.stop * gate.rows_per_token
    return random.randrange(start + margin, stop - margin)


def _plant(source, gate, description, change, answer, first_row):
    def edit(port):
        port.row_edits[gate.name] = change

    answers = with_identities(source.hp, [answer])
    return Plant(source, f"{gate.name}: {description}", edit, gate.name, answers, first_row)


def shifted(random, source):
    gate, shift = _any_gate(random, source.hp), signed_count(random, 8)
    if source.hp.family.streams and gate.side == "dec":  # a row cannot hold what later tokens will bring
        shift = abs(shift)
    first = 0 if random.random() < 0.3 else _row_in_speech(random, source, gate, abs(shift))
    gap = random.choice(["zeros", "repeats"])

    def change(rows):
        origins = torch.arange(len(rows))
        origins[first:] -= shift
        nearest = origins.clamp(0, len(rows) - 1)
        moved = rows[nearest]
        if gap == "zeros":
            moved[nearest != origins] = 0
        return moved

    description = f"shifted {shift:+} from row {first}, any gap as {gap}"
    return _plant(source, gate, description, change, Answer("rows-shifted", shift), first)


def stale(random, source):
    gate, length = _any_gate(random, source.hp), count(random, 1, 12)
    first = _row_in_speech(random, source, gate, length)

    def change(rows):
        held = rows[first - 1].expand(length, -1)
        return torch.cat([rows[:first], held, rows[first + length :]])

    return _plant(source, gate, f"{length} stale from row {first}", change, Answer("rows-stale", length), first)


def repeated(random, source):
    gate, length = _any_gate(random, source.hp), count(random, 1, 12)
    first = _row_in_speech(random, source, gate, length)

    def change(rows):
        return torch.cat([rows[:first], rows[first - length : first], rows[first + length :]])

    return _plant(source, gate, f"{length} repeated at row {first}", change, Answer("rows-repeated", length), first)


def _run_of_whole_tokens(random, source):
    """The projector can only stack whole tokens."""
    gate = _resizable_gate(random, source.hp)
    length = count(random, 1, 6) * gate.rows_per_token
    return gate, length, _row_in_speech(random, source, gate, length)


def missing(random, source):
    gate, length, first = _run_of_whole_tokens(random, source)

    def change(rows):
        return torch.cat([rows[:first], rows[first + length :]])

    return _plant(source, gate, f"{length} cut out at row {first}", change, Answer("rows-missing", length), first)


def surplus(random, source):
    gate, length, first = _run_of_whole_tokens(random, source)

    def change(rows):
        return torch.cat([rows[:first], rows[first - length :]])

    return _plant(source, gate, f"{length} put in at row {first}", change, Answer("rows-surplus", length), first)


def stem_context_lost(random, source):
    feed = count(random, 4, 100)

    def edit(port):
        whole = port.stem.forward
        port.stem.forward = lambda mel: torch.cat([whole(frames) for frames in mel.split(2 * feed, 2)], 1)

    return Plant(source, f"feeds of {feed} rows in the stem", edit, STEM, [Answer("feed-context-lost", feed)], feed)


def block_context_lost(random, source):
    place, feed = places.some_blocks(random, source.hp, ["enc"]), count(random, 4, 100)

    def edit(block):
        right = block.visible
        block.visible = lambda query, key: right(query, key) & (query // feed == key // feed)

    return in_blocks(source, place, f"feeds of {feed} rows", edit, [Answer("feed-context-lost", feed)], first_row=feed)


def chunk_surplus(random, source):
    def edit(port):
        port.samples = np.pad(port.samples, (0, CHUNK_SAMPLES))

    return Plant(source, "one more chunk of silence", edit, MEL, [Answer("padding-chunk-surplus")])


def chunk_missing(random, source):
    """A right port may dump only its first chunks, so it is the prompt, made for fewer, that shows this fault."""
    cut = random.choice(["samples", "mel"])

    def edit(port):
        if cut == "samples":
            port.samples = port.samples[:-CHUNK_SAMPLES]
        else:
            port.row_edits[MEL] = lambda mel: mel[: -CHUNK_SAMPLES // HOP]
        first = port.prompt.tolist().index(port.hf.config.audio_token_id)
        port.prompt = torch.cat([port.prompt[:first], port.prompt[first + CHUNK_SAMPLES // TOKEN_SAMPLES :]])

    two_chunks = replace(source, seconds=random.randint(31, 33))
    return Plant(two_chunks, f"the last chunk left out of the {cut}", edit, PROMPT, [Answer("padding-chunk-missing")])


def kinds(hp):
    found = {
        "rows-shifted": shifted,
        "rows-stale": stale,
        "rows-repeated": repeated,
        "rows-missing": missing,
        "rows-surplus": surplus,
    }
    if hp.family.streams:
        return found | {
            "feed-context-lost-in-stem": stem_context_lost,
            "feed-context-lost-in-blocks": block_context_lost,
        }
    return found | {"padding-chunk-surplus": chunk_surplus, "padding-chunk-missing": chunk_missing}
