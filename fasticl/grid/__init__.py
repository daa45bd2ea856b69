"""Expands swept settings into a grid of cells, each with its task, model and optimiser."""
