"""`python -m jaxsmo` is the `jaxsmo` command."""

from jaxsmo.cli.main import run_process

if __name__ == "__main__":
    run_process()
