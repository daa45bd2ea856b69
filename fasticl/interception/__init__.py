"""Runs a module while intercepting its dropout, attention and softmax calls."""
