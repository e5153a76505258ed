"""Runs the `export` command as `python -m pgmwn_fast.export`."""

from pgmwn_fast.cli.export import main

if __name__ == "__main__":
    raise SystemExit(main())
