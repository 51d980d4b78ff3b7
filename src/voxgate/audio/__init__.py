"""Any audio or video file, or a pipe, as 16 kHz mono float32."""

from voxgate.audio.opening import load_audio, open_audio
from voxgate.audio.recording import Audio

__all__ = ["Audio", "load_audio", "open_audio"]
