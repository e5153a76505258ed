"""Runs the `doctor` command as `python -m pgmwn_fast.doctor`."""

from pgmwn_fast.cli.doctor import main

if __name__ == "__main__":
    raise SystemExit(main())
