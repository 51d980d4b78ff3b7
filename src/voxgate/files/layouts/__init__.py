"""How each engine names and arranges a model in GGUF."""
