"""Runs the `evaluate` command as `python -m pgmwn_fast.evaluate`."""

from pgmwn_fast.cli.evaluate import main

if __name__ == "__main__":
    raise SystemExit(main())
