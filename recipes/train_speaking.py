"""Train a speaking stand-in through the HF model until it recites the probe clips.

    python recipes/train_speaking.py speaking-2507

It memorises two clips and knows nothing else. Noise and changes of gain make that survive lossy
audio formats and quantised weights.
"""

import math
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import save_file

from voxgate.convert.checkpoint.naming import published_name
from voxgate.fixtures.configs import write_configs
from voxgate.fixtures.probes import CLIPS, DATA, clip_path, clip_text, clip_words
from voxgate.fixtures.shapes import SHAPES
from voxgate.model.hparams import DELAYS, TOKEN_SAMPLES
from voxgate.model.vocabulary import (
    AUDIO,
    BEGIN_AUDIO,
    BEGIN_INST,
    BOS,
    END_INST,
    EOS,
    STREAMING_PAD,
    STREAMING_WORD,
    TRANSCRIBE,
)

STEPS = {"speaking-2507": 700, "speaking-2602": 1200}
TRANSLATIONS = {
    "short": {
        "French": "Chaque porte tient, et le cerisier fleurit.",
        "German": "Jedes Tor hält, und die Kirsche blüht.",
        "English": "Every gate holds, and the cherry tree blooms.",
    },
    "long": {
        "French": "Le ferry quitte le port avant l'aube. Sept passagers regardent les lumières s'effacer derrière eux. "
        "Un cuisinier compte douze pains et un panier de prunes. Personne ne parle avant que l'île apparaisse. "
        "Puis la capitaine sonne deux fois sa cloche. En silence, chacun rassemble ses bagages.",
        "English": clip_text("long"),
    },
}


def roughened(samples):
    hiss = np.random.normal(0, 10 ** random.uniform(-5, -2.7), len(samples))
    smoothed = np.convolve(samples, [0.25, 0.5, 0.25], "same")
    return random.choice([samples, random.uniform(0.45, 1.2) * (random.choice([samples, smoothed]) + hiss)])


def loss_2507(model, encode, clip, samples):
    chunks = math.ceil(len(samples) / 480000)
    padded = np.pad(samples, (0, chunks * 480000 - len(samples)))
    mel = transformers.WhisperFeatureExtractor(128)(padded, sampling_rate=16000, truncation=False, return_tensors="pt")
    audio = model.get_audio_features(torch.cat(mel.input_features.split(3000, dim=-1))).pooler_output
    hints = [[], encode("lang:en")]
    tasks = [([END_INST, *hint, TRANSCRIBE], clip_text(clip)) for hint in hints]
    tasks += [([*encode(f"Translate this to {name}."), END_INST], text) for name, text in TRANSLATIONS[clip].items()]
    loss = 0
    for request, answer in tasks:
        target = torch.tensor([*encode(answer), EOS])
        ids = torch.tensor([BOS, BEGIN_INST, BEGIN_AUDIO, *[AUDIO] * len(audio), *request, *target[:-1]])
        embedded = model.get_input_embeddings()(ids).masked_scatter((ids == AUDIO)[:, None], audio)
        logits = model(inputs_embeds=embedded[None], logits_to_keep=len(target), use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits, target, reduction="sum") / 50
    return loss


def timed_ids(encode, clip, delay, positions):
    """A word's first token stands at its start, and its last at its end."""
    ids = [BOS] + [STREAMING_PAD] * (positions - 1)
    for n, (word, start, end) in enumerate(clip_words(clip)):
        text = " " * bool(n) + word
        tokens = encode(text)
        if len(tokens) == 1:
            tokens = encode(text[:-1]) + encode(text[-1])
        first = 32 + delay + max(1, round(start / 0.08))
        last = max(first + len(tokens) - 1, 32 + delay + round(end / 0.08) - 1)
        if n and ids[first - 1] == STREAMING_PAD:
            ids[first - 1] = STREAMING_WORD
        for position, token in zip(np.linspace(first, last, len(tokens)).round().astype(int), tokens, strict=True):
            assert ids[position] == STREAMING_PAD, f"{word} runs into the word before it"
            ids[position] = token
    return torch.tensor(ids)


def loss_2602(model, encode, clip, samples):
    padded = np.pad(samples, (32 * TOKEN_SAMPLES, -len(samples) % TOKEN_SAMPLES + 41 * TOKEN_SAMPLES))
    mel = transformers.VoxtralRealtimeFeatureExtractor()(
        padded, sampling_rate=16000, return_tensors="pt"
    ).input_features
    audio = model.get_audio_features(mel, use_cache=False).pooler_output
    loss = 0
    for delay in (6, 30, *random.sample(DELAYS, 2)):
        ids = timed_ids(encode, clip, delay, audio.shape[1] - 30 + delay)
        embedded = model.get_input_embeddings()(ids)[None] + audio[:, : len(ids)]
        condition = model.model.time_embedding(torch.tensor([float(delay)]))[None]
        hidden = model.model.language_model(inputs_embeds=embedded, t_cond=condition, use_cache=False).last_hidden_state
        targets = torch.cat([ids[33 + delay :], torch.tensor([STREAMING_PAD])])
        loss += torch.nn.functional.cross_entropy(model.lm_head(hidden[0, 32 + delay :]), targets)
    return loss


def train(name):
    transformers.set_seed(0)
    hp = SHAPES[name]
    with tempfile.TemporaryDirectory() as folder:
        write_configs(hp, Path(folder))
        config, tokenizer = (
            transformers.AutoConfig.from_pretrained(folder),
            Tekkenizer.from_file(f"{folder}/tekken.json"),
        )
    model = getattr(transformers, config.architectures[0])(config).float()
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and "embed_" not in key:
            torch.nn.init.normal_(weight, std=0.7 * weight[0].numel() ** -0.5)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.15)
    clips = {clip: soundfile.read(clip_path(clip), dtype="float32")[0] for clip in CLIPS}
    loss_of = loss_2602 if hp.family.streams else loss_2507
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, STEPS[name], pct_start=0.1, cycle_momentum=False)
    for step in range(STEPS[name]):
        optimiser.zero_grad()
        loss = sum(
            loss_of(
                model, lambda text: tokenizer.encode(text, False, False), clip, roughened(samples).astype(np.float32)
            )
            for clip, samples in clips.items()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        if step % 50 == 49:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    kept = {key: weight for key, weight in model.named_parameters() if "embed_positions" not in key}
    save_file(
        {published_name(key): weight.detach().bfloat16() for key, weight in kept.items()}, DATA / f"{name}.safetensors"
    )


if __name__ == "__main__":
    train(sys.argv[1])
