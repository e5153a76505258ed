"""Runs the `inspect` command as `python -m pgmwn_fast.inspect`."""

from pgmwn_fast.cli.inspect import main

if __name__ == "__main__":
    raise SystemExit(main())
