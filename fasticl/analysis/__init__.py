"""What is derived from a run folder, with no training."""
