"""One reader for each log format. Each yields observations."""
