"""Record the tensors of an MLX port while it runs, and write them as a dump folder."""

import argparse
from collections import defaultdict
from functools import wraps
from pathlib import Path

import mlx.core as mx
import numpy as np

LAST_STEP = 8


def make_parser(description):
    """The arguments that every script takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkpoint", type=Path, help="a folder that `voxgate fixture` wrote")
    parser.add_argument("audio", type=Path)
    parser.add_argument("dump", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of the weights; by default the port's choice")
    return parser


def parse(parser):
    """Parse the command line, and refuse the paths that would give a misleading run."""
    args = parser.parse_args()
    # The ports take a missing folder for a repo id, and try to download it.
    if not args.checkpoint.is_dir():
        parser.error(f"{args.checkpoint} is not a folder")
    if not args.audio.is_file():
        parser.error(f"{args.audio} is not a file")
    # Gates left by another run would be judged as this one's.
    if args.dump.exists() and any(args.dump.iterdir()):
        parser.error(f"{args.dump} is not empty")
    return args


def given(**options):
    """Only the options that were set, so that the port's own defaults fill the rest."""
    return {name: value for name, value in options.items() if value is not None}


def watch(owner, name, observe):
    """Call `observe(result, *args)` after each call of a function or method of `owner`."""
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        observe(result, *args)
        return result

    setattr(owner, name, watched)


def watch_module(module, observe):
    """Call `observe(result, *args)` after each call of one module."""

    # MLX has no hooks, and Python looks `__call__` up on the class, so the module gets a class of its own.
    class Watched(type(module)):
        # mlx-audio reads the signature to learn what a model accepts.
        @wraps(type(module).__call__)
        def __call__(self, *args, **kwargs):
            result = super().__call__(*args, **kwargs)
            observe(result, *args)
            return result

    module.__class__ = Watched


def as_rows(tensor):
    """A float32 copy with its leading axes joined. NumPy has no bfloat16, so MLX does the cast."""
    values = np.array(tensor.astype(mx.float32))
    return values.reshape(-1, values.shape[-1])


class Tap:
    """The gates of one run. The rows of successive calls are joined, since ports work a chunk or a step at a time."""

    def __init__(self):
        self.pieces = defaultdict(list)
        self.prompt = None
        self.logits = {}

    def add(self, gate, tensor):
        self.pieces[gate].append(as_rows(tensor))

    def output(self, gate, module):
        def observe(result, *_):
            # Some blocks return their attention weights too.
            self.add(gate, result[0] if isinstance(result, tuple) else result)

        watch_module(module, observe)

    def encoder(self, blocks, norm):
        for index, block in enumerate(blocks):
            self.output(f"enc.block.{index}.out", block)
        self.output("enc.out", norm)

    def decoder(self, embedding, blocks, norm):
        watch_module(embedding, self.add_embeddings)
        self.input("dec.audio_injected", blocks[0])
        for index, block in enumerate(blocks):
            self.output(f"dec.block.{index}.out", block)
        self.output("dec.out_before_head", norm)

    def input(self, gate, module):
        watch_module(module, lambda _, tensor, *__: self.add(gate, tensor))

    def add_embeddings(self, embeddings, ids):
        # Every port embeds the whole prompt before anything else.
        if self.prompt is None:
            self.prompt = ids.reshape(-1).tolist()
        self.add("dec.token_emb", embeddings)

    def add_logits(self, logits, *_):
        # A port may prefill in several calls, so the step comes from the positions run, not from the calls made.
        positions = sum(len(piece) for piece in self.pieces["dec.out_before_head"])
        step = positions - len(self.prompt)
        if 0 <= step <= LAST_STEP:
            self.logits[step] = as_rows(logits)[-1]

    def save(self, folder, tokens, text, *, prompt_only=False, stream=False):
        """Write the dump. `prompt_only` is for 2507, whose decoder gates leave the decoding steps out."""
        gates = {gate: np.concatenate(pieces) for gate, pieces in self.pieces.items()}
        # The mel is gathered as rows of frames, like the other gates, but is judged as [mels, frames].
        gates["enc.mel.in"] = gates["enc.mel.in"].T
        for gate in gates:
            if prompt_only and gate.startswith("dec."):
                gates[gate] = gates[gate][: len(self.prompt)]

        first = "stream.logits_raw" if stream else "dec.logits_raw"
        for step, logits in self.logits.items():
            # Some ports run a step ahead, for a token that they never give.
            if step < len(tokens):
                gates[f"{first}.gen{step}" if step else first] = logits
        gates["prompt.ids"] = np.array(self.prompt)
        gates["tokens"] = np.array(tokens)

        folder.mkdir(parents=True, exist_ok=True)
        for gate, values in gates.items():
            np.save(folder / f"{gate}.npy", np.ascontiguousarray(values))
        (folder / "text.txt").write_bytes(text.encode())
