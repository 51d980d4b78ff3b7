"""Convert Voxtral to GGUF, run it, and check any port against Hugging Face."""

__version__ = "0.1.0"
