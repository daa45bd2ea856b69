"""`python -m fasticl_cli` is the `fasticl` command."""

from fasticl_cli.main import main

if __name__ == "__main__":
    main(prog_name="fasticl")
