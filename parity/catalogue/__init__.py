"""The known faults. `registry` lists them all."""
