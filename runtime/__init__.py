"""Runs a GGUF file in float32 arithmetic, with its weights mapped in their stored type."""

from voxgate.runtime.loader import load
from voxgate.runtime.realtime import Stream
from voxgate.runtime.transcribe import transcribe
from voxgate.runtime.transcript import Transcript, Word

__all__ = ["Stream", "Transcript", "Word", "load", "transcribe"]
