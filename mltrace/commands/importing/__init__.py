"""An old folder of results becomes run directories."""
