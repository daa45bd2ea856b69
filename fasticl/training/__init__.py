"""Takes cells to the end of their training: here, on Ray or on Slurm."""
