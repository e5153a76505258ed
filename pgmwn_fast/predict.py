"""Runs the `predict` command as `python -m pgmwn_fast.predict`."""

from pgmwn_fast.cli.predict import main

if __name__ == "__main__":
    raise SystemExit(main())
