"""A user's own task or model: reading, comparing, trusting and running its code, and pointing errors at it."""
