"""Reads and writes the run folder. docs/reference/run-folder.md describes its format."""
