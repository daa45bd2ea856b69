"""What is derived from a run folder with no training, no torch and none of a user's code. It all starts at `Cells`."""
