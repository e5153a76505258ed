"""Runs the `train` command as `python -m pgmwn_fast.train`."""

from pgmwn_fast.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main())
