"""Trains cells, with their evaluations and checkpoints, on this machine, on Ray or on Slurm."""
