"""Proves weights in a layout that voxgate has never seen, by matching them with a checkpoint's values."""
