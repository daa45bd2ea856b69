"""A module as a stack holds it: its parameters in one flat buffer, and its extra state beside that."""
