"""Finds labels that are wrong in groups, from reviewed rows and category names, and chooses the rows to review.

A network learns a wrong mapping rule as readily as the truth, so this works on the encoder as it is before training.
"""
