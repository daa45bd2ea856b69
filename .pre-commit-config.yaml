# The checks of .ci/run that take seconds, with the tools that `pip install -e '.[dev]'` brings.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff check, entry: ruff check --fix, language: system, types_or: [python, jupyter] }
      - { id: format, name: ruff format, entry: ruff format, language: system, types_or: [python, jupyter] }
      - { id: mypy, name: mypy, entry: mypy, language: system, types: [python], pass_filenames: false }
      - { id: layers, name: import layers, entry: lint-imports, language: system, types: [python], pass_filenames: false }
