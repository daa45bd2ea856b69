"""Draws figures from `Results`. This package writes no files, and leaves matplotlib's global state unchanged."""
