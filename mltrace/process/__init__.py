"""Start, watch and stop process trees, and follow their logs."""
