"""Encoders, heads and the saved format."""
