"""From settings to cells, each with its task, model and optimiser."""
