"""Settings for a process that is voxgate's own. The library leaves its caller's alone."""

import atexit
import ctypes
import gc
import platform
import sys

from voxgate.errors import VoxgateError


def require_supported_system() -> None:
    if sys.platform == "win32":
        raise VoxgateError("voxgate runs on Linux and macOS. On Windows, install it inside WSL.")


def tune() -> None:
    gc.set_threshold(100_000)  # by default, a fifth of the time to import transformers goes to the collector
    atexit.register(gc.freeze)  # its last sweep over torch's objects would delay the exit by most of a second
    # glibc hands each large activation back to the kernel, and faulting it in again costs a tenth of a run.
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
