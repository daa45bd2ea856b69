"""The run folder on disk. docs/run-folder.md gives its format."""
