"""Run many points: one after another, in parallel or on Slurm."""
