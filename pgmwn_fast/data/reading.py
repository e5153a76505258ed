"""How a file's columns become titles and labels. A model remembers it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """Every field is a JSON value. A column that is not named is found by its usual names."""

    text_columns: Sequence[str] = ()
    label_column: str | None = None


DEFAULT_READING = Reading()
