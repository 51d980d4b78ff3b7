"""Measure a port's gates against the reference, and say which are to blame."""
