"""A stored run becomes the same job again."""
