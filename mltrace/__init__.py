"""Run GPU jobs from Hydra configs, and land what they did in MLflow."""
