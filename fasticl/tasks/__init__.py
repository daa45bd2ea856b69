"""Task families. The trainer knows only the interface in `base`."""
