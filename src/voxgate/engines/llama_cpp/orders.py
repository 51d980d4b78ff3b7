"""What the engine tells its child."""

from dataclasses import dataclass

from voxgate.request import Request


@dataclass(frozen=True)
class Orders:
    llama_lib: str
    gguf: str
    mmproj: str
    samples: str
    folder: str
    request: Request
    steps: list[int]  # whose logits to dump
    gates: list[str]
    threads: int
    flash_attention: bool
