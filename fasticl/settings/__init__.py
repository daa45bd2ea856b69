"""Names, ranges and presets. Nothing here imports torch, so help and most errors are instant."""
