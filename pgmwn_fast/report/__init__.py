"""Metrics and the files that a run leaves."""
