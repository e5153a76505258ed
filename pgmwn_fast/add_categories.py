"""Runs the `add-categories` command as `python -m pgmwn_fast.add_categories`."""

from pgmwn_fast.cli.add_categories import main

if __name__ == "__main__":
    raise SystemExit(main())
