"""Plumbing that knows nothing of Voxtral's maths."""
