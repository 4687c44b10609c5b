"""The searches other than the grid. `choose` picks the one that a command line asks for."""
