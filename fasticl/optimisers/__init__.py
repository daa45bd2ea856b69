"""The optimisers and learning rate schedules, written in plain PyTorch for a stack's flat buffer."""
