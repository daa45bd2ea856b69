"""The built-in architectures, written as ordinary PyTorch modules."""
