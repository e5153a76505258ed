"""Parses the commands' flags, prints their results and returns their exit statuses.

Each command imports what is slow only when it runs, so that `--help` does not wait for torch.
"""
