"""Reads, compares, trusts and runs the code of user-defined tasks and models, and locates errors in it."""
