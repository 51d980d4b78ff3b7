"""transformers' own model in float32, taken apart into stages. Nothing here computes anything wrong on purpose."""

from voxgate.parity.reference.model import ALL_LOGITS, IDS, SAMPLES, WHISPER_STEM, Case, Reference
from voxgate.parity.reference.stage import Stage
from voxgate.parity.reference.weights import EMBEDDING

__all__ = ["ALL_LOGITS", "EMBEDDING", "IDS", "SAMPLES", "WHISPER_STEM", "Case", "Reference", "Stage"]
