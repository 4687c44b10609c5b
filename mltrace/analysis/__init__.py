"""Numbers and outcomes, as functions of a run directory."""
