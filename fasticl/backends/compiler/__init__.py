"""Compiles an ordinary nn.Module to the C++ of the `cpu` back end. docs/compiler.md has the stages."""
