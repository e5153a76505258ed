"""Reads catalogues, settles their labels, splits them, and turns their texts into batches of tokens."""
