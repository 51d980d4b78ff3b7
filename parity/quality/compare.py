from voxgate.comparison.compare import compare

__all__ = ["compare"]
