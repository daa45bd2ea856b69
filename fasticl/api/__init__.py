"""The public functions and classes that `import fasticl` provides. No other package of the library imports these."""
