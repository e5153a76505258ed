"""Sets the sizes past which input is refused."""

MAX_ROWS = 10_000_000
"""This limits a labelled file, which is held in memory. Files to categorize are streamed, and have no limit."""
MAX_CATEGORIES = 100_000
MAX_CELL_CHARACTERS = 10_000_000
"""This also limits a line of a text file. Descriptions with embedded pictures reach a few million."""
MAX_LABEL_CHARACTERS = 10_000
