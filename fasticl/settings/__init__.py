"""The names, ranges and presets of the settings.

Nothing here imports torch, so that `--help` and most errors appear at once.
"""
