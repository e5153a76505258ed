"""Runs the `compare` command as `python -m pgmwn_fast.compare`."""

from pgmwn_fast.cli.compare import main

if __name__ == "__main__":
    raise SystemExit(main())
