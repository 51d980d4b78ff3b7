"""Matrix products straight from packed weights."""
