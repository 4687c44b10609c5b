"""Turn a command line into typed configs, with Hydra."""
