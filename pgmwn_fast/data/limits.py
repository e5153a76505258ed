"""Sets the sizes past which input is refused."""

from pathlib import Path

from pgmwn_fast.errors import UserError

MAX_ROWS = 10_000_000
"""This limits a labelled file, which is held in memory. Files to categorize are streamed, and have no limit."""
MAX_CATEGORIES = 100_000
MAX_CELL_CHARACTERS = 10_000_000
"""This also limits a line of a text file. Descriptions with embedded pictures reach a few million."""
MAX_LABEL_CHARACTERS = 10_000
MAX_TEXT_CHARACTERS = 50_000
"""A longer text is not refused but cut, since no model reads further."""
MAX_COLUMNS = 16_384
"""As in Excel."""
MAX_FIELDS = 2_000
"""Of all the records of a JSON or XML file together. Each field becomes a column, with a cell in every row."""
MAX_NESTING = 100
MAX_LITERAL_CHARACTERS = 1_000_000
"""Python's parser takes hundreds of bytes per character."""
MAX_SHEET_ROWS = 1_048_576
MAX_WORKBOOK_BYTES = 500_000_000
"""Of what a workbook's reader holds in memory, which is mostly its table of strings."""
MAX_EXPANSION = 200
"""Shops' exports unpack to between 3 and 50 times their size."""
FREE_EXPANSION_BYTES = 100_000_000


def check_expansion(path: Path, packed: int, unpacked: int) -> None:
    """Refuses a small file that stands for a huge one."""
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{path} unpacks to over the limit of {MAX_EXPANSION} times its size. "
            "If that is right, give it as a plain CSV file"
        )
