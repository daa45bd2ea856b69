"""Optimisers and schedules, in plain PyTorch on a stack's flat buffer."""
