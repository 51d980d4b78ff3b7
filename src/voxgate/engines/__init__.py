"""Whatever runs a port, or reads what one left behind."""
