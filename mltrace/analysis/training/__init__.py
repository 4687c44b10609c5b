"""A training's progress and speed."""
