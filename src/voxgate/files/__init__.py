"""How it is stored: GGUF files, ggml types and dump folders."""
