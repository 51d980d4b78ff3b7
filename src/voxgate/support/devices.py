"""The device on which torch computes."""

import torch

from voxgate.errors import VoxgateError


def prepare_device(device: str) -> None:
    """Refuse a device that is not there, and turn off TF32, whose ten bits would fail every gate."""
    if device == "cpu":
        return
    if device != "cuda" or not torch.cuda.is_available():
        raise VoxgateError(f"PyTorch finds no {device} device. Use --device cpu, or a CUDA build of torch with a GPU.")
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
