"""From a grid to trained cells in a run folder."""
