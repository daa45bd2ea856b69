"""The tasks, which generate prompts and measure a model's outputs. Training uses only the interface in `base`."""
