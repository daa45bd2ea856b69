"""What changes a run folder: registering and training grids, merging, removing, warm starts and exports."""
