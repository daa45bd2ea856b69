"""Architectures, as ordinary modules."""
