"""Plain transformers as a port: its own `generate`, tapped with hooks, in any type and with either attention."""

from collections import defaultdict
from fnmatch import fnmatchcase

import numpy as np
import torch

from tests.helpers import hf_inputs, hf_model
from voxgate.model.gates import DEFAULT_STEPS, logits_gate
from voxgate.parity.reference.prompts import Prompter

ARITHMETICS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
FULL = ("*",)
LOGITS_ONLY = ("dec.logits_raw*", "tokens", "text")
RECOMMENDED = (
    *("enc.mel.in", "enc.block.[01].out", "proj.out", "dec.audio_injected", "dec.block.[01].out"),
    *("dec.logits_raw", "dec.logits_raw.gen8", "tokens"),
)


def specified(hp):
    """The first, the middle and the last block of each stack, and the gates around them."""
    blocks = (
        f"{side}.block.{n}.out"
        for side, stack in (("enc", hp.encoder), ("dec", hp.decoder))
        for n in (0, stack.layers // 2, stack.layers - 1)
    )
    around = "enc.mel.in", "enc.out", "proj.out", "dec.audio_injected", "dec.out_before_head"
    return (*blocks, *around, "dec.logits_raw", "dec.logits_raw.gen8", "tokens", "text")


def modules_by_gate(hf):
    tower, text = hf.model.audio_tower, hf.model.language_model
    found = {f"enc.block.{n}.out": block for n, block in enumerate(tower.layers)}
    found |= {f"dec.block.{n}.out": block for n, block in enumerate(text.layers)}
    found |= {"enc.embedder.out": tower.embedder, "enc.out": tower.norm} if hasattr(tower, "embedder") else {}
    found.setdefault("enc.out", getattr(tower, "layer_norm", None))
    return found | {"proj.out": hf.model.multi_modal_projector, "dec.out_before_head": text.norm}


def generated_gates(hf, source, samples, request=None, **options):
    """Every gate of one `generate`, with the rows of all its steps joined."""
    inputs, rows = hf_inputs(source, samples, request), defaultdict(list)
    mel, prompt = inputs["input_features"], inputs["input_ids"][0]

    def keep(gate, tensor):
        rows[gate].append(tensor.flatten(0, -2).to(torch.float32, copy=True))

    hooks = [
        module.register_forward_hook(lambda _, __, output, gate=gate: keep(gate, output))
        for gate, module in modules_by_gate(hf).items()
    ]
    first_block = hf.model.language_model.layers[0]
    hooks.append(first_block.register_forward_pre_hook(lambda _, args: keep("dec.audio_injected", args[0])))
    inputs["input_features"] = mel.to(hf.dtype)
    run = hf.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    for hook in hooks:
        hook.remove()
    tokens = run.sequences[0, len(prompt) :]
    gates = {gate: torch.cat(parts) for gate, parts in rows.items()}
    gates |= {logits_gate(step): logits for step, logits in enumerate(run.logits) if step in DEFAULT_STEPS}
    text = Prompter(source / "tekken.json").text(tokens.tolist())
    return gates | {"enc.mel.in": mel, "prompt.ids": prompt, "tokens": tokens, "text": text}


def save(gates, folder, patterns=FULL):
    folder.mkdir(exist_ok=True)
    for gate, value in gates.items():
        if not any(fnmatchcase(gate, pattern) for pattern in patterns):
            continue
        if gate == "text":
            (folder / "text.txt").write_bytes(value.encode())
        else:
            np.save(folder / f"{gate}.npy", np.asarray(value))
    return folder


def dump(source, samples, folder, dtype="float32", attention="sdpa", request=None, **options):
    hf = hf_model(source, dtype, attn_implementation=attention)
    return save(generated_gates(hf, source, samples, request, **options), folder)
