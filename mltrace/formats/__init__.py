"""Parsers for what other programs print or save. They derive no figures."""
