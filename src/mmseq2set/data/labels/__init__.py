"""Interprets a source's label cells, independently of the file format."""
