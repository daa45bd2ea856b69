"""Finds out what a user-defined module does, by running it and following its data."""
