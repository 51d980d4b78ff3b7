"""transformers behind a front end that is written out in NumPy, with one to three faults drawn from a seed."""

from dataclasses import dataclass, field

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from transformers.audio_utils import mel_filter_bank

from tests import hf_port
from tests.helpers import LONG, checked, hf_model, model, wav
from voxgate.audio import load_audio

FILTERS = mel_filter_bank(201, 128, 0, 8000, 16000, "slaney", "slaney").T
TOKEN, CHUNK = 1280, 480000


@dataclass
class FrontEnd:
    realtime: bool
    faults: dict = field(default_factory=dict)  # each id, with its value

    def _padded(self, audio):
        has = self.faults
        left = 0 if "padding-left-missing" in has else has.get("padding-left-miscounted", 32 * self.realtime)
        audio = np.pad(audio, (left * TOKEN, 0))
        filled = -len(audio) % TOKEN + has.get("padding-right-miscounted", 17) * TOKEN
        to_a_chunk = -len(audio) % CHUNK
        slips = {"padding-right-missing": 0, "padding-last-token-unfilled": 17 * TOKEN}
        slips |= {"padding-right-to-30-s": to_a_chunk, "padding-chunk-surplus": to_a_chunk + CHUNK}
        right = next((slips[id] for id in has if id in slips), filled if self.realtime else to_a_chunk)
        return np.pad(audio, (0, right)), left * TOKEN

    def _frames(self, samples, start):
        count = len(samples) // 160
        places = np.arange(count)[:, None] * 160 + np.arange(400)
        if "samples-shifted" in self.faults:
            delay, after, by_frame = self.faults["samples-shifted"]
            is_later = places[:, :1] >= start + after if by_frame else places >= start + after + 200
            places = places - delay * is_later
        edged = np.pad(samples, 200, "reflect")
        return np.pad(edged, (0, 1000))[places]

    def _floored(self, levels):
        has = self.faults
        if size := has.get("mel-floor-per-feed"):
            return np.concatenate(
                [feed.clip(feed.max() - 8) for feed in np.split(levels, range(size, len(levels), size))]
            )
        top = 1.5 if self.realtime and "mel-floor-from-data" not in has else levels.max()
        return levels.clip(has.get("mel-floor-fixed", top - has.get("mel-floor", 8)))

    def _of_a_window(self, audio):
        spectra = np.fft.rfft(self._frames(*self._padded(audio)) * np.hanning(401)[:400])
        return (self._floored(np.log10((np.abs(spectra) ** 2 @ FILTERS.T).clip(1e-10))) + 4) / 4

    def mel(self, audio):
        if held := self.faults.get("samples-16-bit"):
            audio = torch.tensor(audio).to(getattr(torch, held)).float().numpy()
        windows = np.split(audio, range(CHUNK, len(audio), CHUNK)) if "windows-apart" in self.faults else [audio]
        return torch.tensor(np.concatenate([self._of_a_window(one.astype(float)) for one in windows])).float()

    def stem(self, tower, mel):
        """Chunk by chunk in 2507, where a short one is filled with zeros."""
        convolutions = tower.embedder if self.realtime else tower
        chunks = [mel] if self.realtime else F.pad(mel, (0, 0, 0, -len(mel) % 3000)).split(3000)
        x = torch.stack(chunks).mT
        for conv, id, right in zip((convolutions.conv1, convolutions.conv2), ("first", "second"), (2, 1), strict=True):
            both = (right, 0) if self.realtime else (1, 1)
            left = self.faults.get(f"stem-padding-{id}", both[0])
            x = F.gelu(F.conv1d(F.pad(x, (left, sum(both) - left)), conv.weight, conv.bias, conv.stride))
        if not self.realtime:
            x = tower.layers[0](x.mT + tower.embed_positions.weight, attention_mask=None).mT
        return x.mT.flatten(0, 1)[: len(mel) // 2]


def _kinds(random, realtime):
    """One fault of each kind."""

    def one_of(options):
        return dict([list(options.items())[random.integers(len(options))]])

    def among(*values):
        return values[random.integers(len(values))]

    delay = int(random.integers(1, 300)) * among(-1, 1)
    yield {"samples-shifted": (delay, int(random.integers(12000, 30000)), among(True, False))}
    yield {"samples-16-bit": among("bfloat16", "float16")}
    yield {"sample-rate-ignored": among(8000, 22050, 44100)}
    yield {"stem-padding-first": among(0, 3) if realtime else among(0, 2)}
    yield {"stem-padding-second": among(0, 2)}
    floors = {"mel-floor": among(5, 6, 7, 10), "mel-floor-per-feed": among(8, 24, 50, 100)}
    if realtime:
        yield one_of(floors | {"mel-floor-from-data": None})
        yield one_of({"padding-left-missing": None, "padding-left-miscounted": among(8, 16, 30, 38, 64)})
        ends = dict.fromkeys(["padding-right-missing", "padding-last-token-unfilled", "padding-right-to-30-s"])
        yield one_of(ends | {"padding-right-miscounted": among(6, 10, 11, 20, 41)})
    else:
        yield one_of(floors | {"mel-floor-fixed": among(-6.5, -8.0, -5.0)})
        yield {"padding-left-miscounted": among(2, 8, 32)}
        yield one_of(dict.fromkeys(["padding-right-missing", "padding-chunk-surplus"]))


def drawn(seed):
    random, realtime = np.random.default_rng(seed), bool(seed % 2)
    kinds = list(_kinds(random, realtime))
    chosen = random.choice(len(kinds), random.integers(1, 4), replace=False)
    return FrontEnd(realtime, {id: value for n in chosen for id, value in kinds[n].items()})


@torch.no_grad()
def judged(front_end, folder, seed=0, seconds=None, **options):
    """A check of the mel and the gate after it, on a stretch of the long clip that the seed chooses."""
    random, speech = np.random.default_rng(seed), load_audio(LONG)
    start, count = random.integers(16000 * 20), random.integers(50, 70) * TOKEN + random.integers(170, 1000)
    audio = speech[: 16000 * seconds] if seconds else speech[start : start + count]
    rate = front_end.faults.get("sample-rate-ignored", 16000)
    audio = soxr.resample(audio * random.uniform(0.4, 1), 16000, rate).astype(np.float32)
    name = "2602" if front_end.realtime else "2507"
    mel, tower = front_end.mel(audio), hf_model(model(name)).model.audio_tower
    gates = {
        "enc.mel.in": mel.T,
        "enc.embedder.out" if front_end.realtime else "enc.block.0.out": front_end.stem(tower, mel),
    }
    dump = hf_port.save(gates, folder / "dump")
    return checked(name, wav(folder / "clip.wav", audio, rate), candidate=dump, gate=list(gates), **options)


def score(front_end, report):
    """Whether each fault has its name, and the names that are none of them."""
    suspects = [set(fault.suspects) for fault in report.faults]
    planted = set(front_end.faults)
    return all(any(id in some for some in suspects) for id in planted), [s for s in suspects if s and not s & planted]
