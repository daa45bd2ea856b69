"""Architectures. The trainer knows only the interface in `base`."""
