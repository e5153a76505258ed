"""Converts a cell's value to text, and guards text that a spreadsheet would run."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any

_CONTAINERS = (list, tuple, dict)
_FORMULA = re.compile(r"\s*+(?![+-]?[\d.,]++(?:[eE][+-]?\d+)?%?\s*\Z)(?:=\s*+\S|[+\-@]\W*+\w)")


def cell_text(cell: Any) -> str:
    """Returns a cell as a CSV file would show it. Values that are not text come from xlsx, JSON and Parquet."""
    if isinstance(cell, str):
        # JSON can spell half of a surrogate pair, which no encoder or tokenizer accepts.
        if cell.isascii() or cell.isprintable():
            return cell
        return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if cell is None or cell != cell:  # NaN
        return ""
    if isinstance(cell, _CONTAINERS):
        return cell_text(json_text(cell))
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")  # pandas stores whole codes as floats once one is missing
    if isinstance(cell, bytes):
        return cell.decode("utf-8", "backslashreplace")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)


def json_text(value: Any) -> str:
    return json.dumps(
        value,
        ensure_ascii=False,
        default=lambda other: float(other) if isinstance(other, Decimal) else cell_text(other),
    )


def join_text(cells: Iterable[Any]) -> str:
    """Joins the words of some cells. A list, such as a product's bullet points, gives those of its items."""
    texts = []
    for cell in cells:
        if isinstance(cell, _CONTAINERS):
            cell = join_text(cell.values() if isinstance(cell, dict) else cell)
        texts.append(cell_text(cell).strip())
    return " ".join(filter(None, texts))


def guarded(text: str) -> str:
    """Puts an apostrophe before what a spreadsheet would take for a formula. Numbers and bare signs need none."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text
