"""Renders a run's findings as one HTML page."""
