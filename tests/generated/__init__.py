"""Faults planted at random in transformers' own model, to measure how well the judge names them.

Nothing here may use the catalogue's patches: a judge that is measured with its own hypotheses proves nothing.
`drawing.plant` makes a plant from a seed, and `trial.trial` dumps, checks and scores it.
"""
