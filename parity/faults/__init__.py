"""The known faults, and the evidence on which one is named."""
