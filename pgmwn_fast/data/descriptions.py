"""Reads the file that says what each category code means."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pgmwn_fast.data.columns import LABEL_NAMES
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.io.source import DEFAULT_OPTIONS, Source
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.labels import label_key
from pgmwn_fast.errors import UserError

_CODE_NAMES = ("code", "category code", "category id", "id", "label", *LABEL_NAMES)
_DESCRIPTION_NAMES = ("description", "category description", "path", "name", "title", "text", *LABEL_NAMES)
_TAXONOMY_LINE = re.compile(
    r"(?:(?P<google>\d+) [-\u2013] |(?P<shopify>gid://shopify/\w+/(?P<handle>[\w-]+)) : )?(?P<path>.+)"
)

logger = logging.getLogger(__name__)


def read_descriptions(path: Path) -> dict[str, str]:
    descriptions: dict[str, str] = {}
    for code_cell, text_cell in _taxonomy_pairs(path) or _table_pairs(path):
        key, text = label_key(cell_text(code_cell)), join_text([text_cell])
        if key and text and descriptions.setdefault(key, text) != text:
            raise UserError(
                f"--categories {path} describes {code_cell!r} twice: {descriptions[key]!r} and {text!r}"
            )
    return descriptions


def _taxonomy_pairs(path: Path) -> list[Sequence[Any]]:
    """Reads a taxonomy as Google and Shopify publish it, a path on each line. Any other file gives nothing.

    A label may be the line's id, or its path.
    """
    source = Source(path, DEFAULT_OPTIONS)
    if source.suffix != ".txt":
        return []
    lines = (" ".join(line.split()) for line in source.lines())
    entries = [_TAXONOMY_LINE.fullmatch(line) for line in lines if line and not line.startswith("#")]
    paths = {entry["path"] for entry in entries if entry}
    parents = [text.rpartition(" > ")[0] for text in paths if " > " in text]
    has_ids = all(entry and entry.start("path") for entry in entries)
    if not (has_ids or (parents and paths.issuperset(parents))):  # a taxonomy has a line for each parent too
        return []
    codes = ("google", "shopify", "handle", "path")
    return [(entry[code], entry["path"]) for entry in entries if entry for code in codes if entry[code]]


def _table_pairs(path: Path) -> list[Sequence[Any]]:
    table = open_table(path, [_CODE_NAMES, _DESCRIPTION_NAMES])
    code = table.find(_CODE_NAMES)
    description = table.find([name for name in _DESCRIPTION_NAMES if table.find([name]) != code])
    is_one_object = table.content.description == "JSON" and len(list(islice(table.records(), 2))) == 1
    if code is not None and description is not None:
        pairs = list(table.records([code, description]))
    elif is_one_object:  # from codes to descriptions
        pairs = list(zip(table.header, next(table.records()), strict=True))
    elif len(table.header) == 2:  # the first row may be a header or not: no label will match one
        pairs = [table.header, *table.records()]
    else:
        raise UserError(
            f"--categories {path} needs the columns 'code' and 'description', and has {table.header[:20]}"
        )
    return pairs


def check_descriptions(descriptions: Mapping[str, str], categories: Sequence[str]) -> None:
    missing = [name for name in categories if label_key(name) not in descriptions]
    if len(missing) == len(categories):
        raise UserError(f"--categories describes none of the labels, such as {missing[0]!r}")
    if missing:
        logger.warning("--categories does not describe %d categories, such as %r.", len(missing), missing[0])
