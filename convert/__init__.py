"""Checkpoint to GGUF, in slices, without torch or transformers."""
