"""Reads recipes, and decides their claims.

A recipe is an experiment in one TOML file. The built-in recipes are the TOML files in this folder.
"""
