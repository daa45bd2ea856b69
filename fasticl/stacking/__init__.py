"""Represents a module inside a stack: its trained parameters in one flat buffer, and its extra state beside it."""
