"""The reference: transformers and mistral-common in float32, a block at a time, with a loader of its own."""
