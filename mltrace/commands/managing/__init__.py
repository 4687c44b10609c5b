"""The commands that look at recorded runs and annotate them: ls, show, logs, note, exclude."""
