"""Make the probe clips with eSpeak NG (1.51 made the committed ones): python recipes/probe_clips.py

Words are spoken one by one and joined, so their times are exact. Both clips have sound at the first
and the last sample. The long one is loud, then quiet, and has a word across the seam at 30 s.
"""

import io
import json
import subprocess

import numpy as np
import soundfile
import soxr

from voxgate.fixtures.probes import DATA, clip_path

RATE = 16000
VOICES = {"さくら": "ja"}
# Each sentence with its loudness and the seconds of pause after it.
SCRIPTS = {
    "short": [("Every gate holds, and the さくら blooms.", 0.6, 0)],
    "long": [
        ("The ferry leaves the harbour before dawn.", 0.9, 1.2),
        ("Seven passengers watch the lights fade behind them.", 0.7, 1.0),
        ("A cook counts twelve loaves and one basket of plums.", 0.5, 3.0),
        ("Nobody speaks until the island appears.", 0.3, 1.4),
        ("Then the captain rings her bell twice.", 0.15, None),  # as long as puts a word on the seam
        ("Quietly everyone gathers their luggage.", 0.04, 0),
    ],
}


def speak(word):
    command = ["espeak-ng", "-v", VOICES.get(word, "en-us"), "-s", "150", "--stdout", word]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    samples = soxr.resample(samples, rate, RATE)
    heard = np.flatnonzero(np.abs(samples) > 0.04)
    return samples[heard[0] : heard[-1] + 1] / np.abs(samples).max()


def make(script):
    pieces, words = [], []
    for sentence, loudness, pause in script:
        for word in sentence.split():
            start = sum(map(len, pieces))
            pieces += [loudness * speak(word), np.zeros(RATE // 8)]
            words.append([word, round(start / RATE, 3), round((start + len(pieces[-2])) / RATE, 3)])
        pieces[-1] = np.zeros(int(RATE * (29.75 - words[-1][2] if pause is None else pause)))
    samples = np.concatenate(pieces)
    return samples + np.random.default_rng(0).normal(0, 2e-4, len(samples)), words


if __name__ == "__main__":
    times = {}
    for name, script in SCRIPTS.items():
        samples, times[name] = make(script)
        soundfile.write(clip_path(name), samples, RATE, "PCM_16")
    (DATA / "words.json").write_bytes(json.dumps(times, ensure_ascii=False).encode() + b"\n")
