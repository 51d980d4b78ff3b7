from voxgate.comparison.options import CompareOptions

__all__ = ["CompareOptions"]
