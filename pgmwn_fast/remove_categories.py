"""Runs the `remove-categories` command as `python -m pgmwn_fast.remove_categories`."""

from pgmwn_fast.cli.remove_categories import main

if __name__ == "__main__":
    raise SystemExit(main())
