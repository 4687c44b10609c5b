"""From a command line to typed configs, with Hydra."""
