"""Recipes: experiments as plain TOML files. The built-in ones are in this folder."""
