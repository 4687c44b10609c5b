"""What torch.compile did in a job: its graph breaks, its recompilations, and its cache."""
