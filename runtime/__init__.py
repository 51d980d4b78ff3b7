"""Runs a GGUF file in float32 arithmetic, with its weights mapped in their stored type."""

from voxgate.runtime.batch import transcribe_many
from voxgate.runtime.loader import load
from voxgate.runtime.realtime import Stream
from voxgate.runtime.text.transcript import Transcript, Word
from voxgate.runtime.transcribe import transcribe

__all__ = ["Stream", "Transcript", "Word", "load", "transcribe", "transcribe_many"]
