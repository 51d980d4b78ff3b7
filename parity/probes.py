"""The clips and requests on which a port is run."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
import soxr

from voxgate.audio import load_audio
from voxgate.engines.engine import Knob
from voxgate.fixtures.probes import CLIPS, clip_path
from voxgate.model.hparams import CHUNK_SAMPLES, SAMPLE_RATE
from voxgate.parity.reference import Case, Reference
from voxgate.parity.result import Convention
from voxgate.request import Request

MAX_SECONDS = 900  # enough to cross the widest window, which takes 655 s
_DELAYS_AND_FEEDS = ((80, 37), (2400, 1013))  # in ms: both extremes, and feeds that end inside a mel frame
_HIGH_RATE = 44100
_SPEECH_BAND, _HIGH_BAND = (0, 6100), (9900, 21000)  # in Hz; good resamplers differ in what lies between


@dataclass(frozen=True)
class Probe:
    name: str
    samples: np.ndarray
    request: Request
    original: tuple[np.ndarray, int] | None = None  # [frames, channels] and their rate, if the port must resample
    tests_only_resampling: bool = False  # if so, only the mel is judged, against what any good resampler gives

    @property
    def conventions(self) -> frozenset[Convention]:
        return frozenset([Convention.OWN_RESAMPLER] * self.tests_only_resampling)

    @property
    def as_saved(self) -> tuple[np.ndarray, int]:
        """The samples and the rate of the file that a port is handed."""
        return self.original or (self.samples, SAMPLE_RATE)

    def for_a_wav_file(self) -> "Probe":
        """With the samples that a port gets from a 16-bit file, which any port can read."""
        return self if self.original else replace(self, samples=in_16_bits(self.samples))

    def case(self, reference: Reference, request: Request) -> Case:
        return replace(reference.case(self.samples, request), original=self.original)


def in_16_bits(samples: np.ndarray) -> np.ndarray:
    return ((samples * 32768).round().clip(-32768, 32767) / 32768).astype(np.float32)


def _as_saved(path: Path) -> tuple[np.ndarray, int] | None:
    """Unless that is 16 kHz mono, or in a format that a port would leave to a library."""
    with suppress(soundfile.SoundFileError):
        if path.is_file() and ((info := soundfile.info(path)).samplerate, info.channels) != (SAMPLE_RATE, 1):
            return soundfile.read(path, MAX_SECONDS * info.samplerate, dtype="float32", always_2d=True)
    return None


def given_probes(audio: Collection[Path], request: Request, read_by_the_port: bool = False) -> list[Probe]:
    """Otherwise voxgate hands the port its samples."""
    paths = audio or [clip_path(name) for name in CLIPS]
    loaded = ((path, load_audio(path, MAX_SECONDS)) for path in paths)
    return [
        Probe(path.name, samples, request, _as_saved(path) if read_by_the_port else None) for path, samples in loaded
    ]


def _band(samples: np.ndarray, band: tuple[int, int]) -> np.ndarray:
    hertz = np.fft.rfftfreq(len(samples), 1 / _HIGH_RATE)
    return np.fft.irfft(np.fft.rfft(samples) * ((band[0] <= hertz) & (hertz < band[1])), len(samples))


def _stereo(speech: np.ndarray) -> np.ndarray:
    """Unlike channels, with a loud hiss that a poor resampler folds down onto the speech."""
    speech = soxr.resample(speech, SAMPLE_RATE, _HIGH_RATE)
    random, channels = np.random.default_rng(0), []
    for voice in (0.6 * speech, 0.3 * speech[::-1]):
        room, hiss = random.standard_normal((2, len(voice)))
        channels.append(_band(voice + 0.02 * room, _SPEECH_BAND) + _band(0.15 * hiss, _HIGH_BAND))
    seconds = np.arange(len(speech)) / _HIGH_RATE
    fade = np.sin(np.pi / 2 * (np.minimum(seconds, seconds[::-1]) / 0.05).clip(max=1)) ** 2  # edges differ too
    return in_16_bits(np.stack(channels, 1) * fade[:, None])


def thorough_probes(request: Request, knobs: Collection[Knob]) -> Iterator[Probe]:
    short = load_audio(clip_path("short"))
    for delay_ms, feed_ms in _DELAYS_AND_FEEDS:
        asked, changes = request, []
        if Knob.DELAY in knobs:
            asked = replace(asked, delay_ms=delay_ms)
            changes.append(f"a delay of {delay_ms} ms")
        if Knob.FEED in knobs:
            asked = replace(asked, stream=True, stream_chunk_ms=feed_ms)
            changes.append(f"feeds of {asked.feed_samples} samples")
        if changes:
            yield Probe(f"short.wav with {' and '.join(changes)}", short, asked)
    if Knob.LENGTH in knobs:
        yield Probe("30 s of long.wav", load_audio(clip_path("long"))[:CHUNK_SAMPLES], request)
    if Knob.RATE in knobs:
        original = _stereo(short)
        samples = soxr.resample(original.mean(1), _HIGH_RATE, SAMPLE_RATE)
        yield Probe("44.1 kHz stereo", samples, request, (original, _HIGH_RATE), tests_only_resampling=True)
