"""Pure parsers of what programs print."""
