"""The fasticl command line."""
