"""What a porter does by hand: transformers in float32, one pass over the prompt and some tokens, with hooks.

python -m benchmarks.plain_pass MODEL AUDIO DIR
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers

TOKENS = 32  # of a 2507 answer, as in a check


def inputs_2507(folder, samples):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    mel = extractor(samples, sampling_rate=16000, pad_to_multiple_of=480000, truncation=False, return_tensors="pt")
    chunks = torch.cat(mel.input_features.split(3000, -1))
    ids = [1, 3, 25, *[24] * 375 * len(chunks), 4, 34, *range(1000, 1000 + TOKENS)]
    return {"input_ids": torch.tensor([ids]), "input_features": chunks, "logits_to_keep": TOKENS + 1}


def inputs_2602(folder, samples):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    padded = np.pad(samples, (32 * 1280, -len(samples) % 1280 + 17 * 1280))
    mel = extractor(padded, sampling_rate=16000, return_tensors="pt").input_features
    return {"input_ids": torch.full((1, len(padded) // 1280), 32), "input_features": mel, "num_delay_tokens": 6}


def main(folder, audio, output):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype="float32").eval()
    output.mkdir(exist_ok=True)
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Layer") and ".layers." in name and name[-1].isdigit():
            module.register_forward_hook(lambda _, x, y, name=name: np.save(output / name, y[0].numpy()))
    inputs = inputs_2602 if "Realtime" in architecture else inputs_2507
    with torch.inference_mode():
        logits = model(**inputs(folder, soundfile.read(audio, dtype="float32")[0]), use_cache=False).logits
    np.save(output / "logits", logits[0].numpy())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
