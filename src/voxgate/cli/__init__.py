"""The command line: thin wrappers that import their library function only when they run."""
