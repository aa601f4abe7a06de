"""`python -m jaxsmo` is the `jaxsmo` command."""

from jaxsmo.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
