"""Runs the whole jobs: from files through splits and training to a result, and from a result to files."""
