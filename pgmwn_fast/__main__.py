"""Runs any command as `python -m pgmwn_fast COMMAND`."""

from pgmwn_fast.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
