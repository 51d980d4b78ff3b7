"""Looks for the causes of errors. It adds to the evidence, and sets no status."""
