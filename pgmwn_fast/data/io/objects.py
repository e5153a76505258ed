"""Reads records with named fields: JSON, JSON Lines, and the Python literals of Amazon's 2014 metadata."""

import ast
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ijson

from pgmwn_fast.data.columns import Wanted, count_wanted
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.errors import UserError

_RECORDS_TO_SAMPLE = 1000
_EVENTS_TO_SAMPLE = 200_000


def read_objects(source: Source, wanted: Wanted, every_column: bool) -> Content:
    objects: Callable[[], Iterator[dict[str, Any]]]
    first, *others = source.head.strip().splitlines()
    if first.startswith("{'"):
        objects, description = lambda: _line_objects(source, _literal), "a Python literal on each line"
    elif first[0] + first.rstrip()[-1] == "{}" and (others or source.suffix in (".jsonl", ".ndjson")):
        objects, description = lambda: _line_objects(source, json.loads), "JSON Lines"
    else:
        prefix = _records_prefix(source, wanted)
        objects, description = lambda: _document_objects(source, prefix), "JSON"

    # A record may lack a field, so the header is the union of the records' fields.
    fields: dict[str, Any] = {}
    for count, record in enumerate(objects(), start=1):
        fields.update(record)
        may_stop = not every_column and count % _RECORDS_TO_SAMPLE == 0
        if may_stop and count_wanted(fields, wanted) == len(wanted):
            break
    header = list(fields)
    if not header:
        raise UserError(f"{source.path} has no records")

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        names = [header[column] for column in columns]
        return ([record.get(name) for name in names] for record in objects())

    return Content(header, records, description)


def _literal(line: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of backslashes that start no escape
        return ast.literal_eval(line.strip())


def _line_objects(source: Source, parse: Callable[[str], Any]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(source.lines(), start=1):
        if line.isspace():
            continue
        try:
            record = parse(line)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", type(error).__name__)
            raise UserError(f"{source.path}, line {number}: not a whole JSON record ({reason})") from None
        if not isinstance(record, dict) or (
            parse is _literal and not all(type(key) is str for key in record)
        ):
            raise UserError(f"{source.path}, line {number}: not a record with named fields")
        yield record


def _parse_document(source: Source, parse: Callable[..., Iterator[Any]], *arguments: str) -> Iterator[Any]:
    with source.open_text() as file:
        as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
        try:
            yield from parse(as_utf8, *arguments, multiple_values=True, allow_comments=True)
        except ijson.JSONError as error:
            reason = " ".join(str(error).replace("(right here) ------^", "").split())
            raise UserError(f"{source.path} is not valid JSON: {reason}") from None


def _records_prefix(source: Source, wanted: Wanted) -> str:
    """Finds where the records are, in ijson's notation. A shop's API wraps them, as in {"products": [...]}."""
    fields: dict[str, set[str]] = defaultdict(set)
    has_plain_values = False
    for prefix, event, value in islice(_parse_document(source, ijson.parse), _EVENTS_TO_SAMPLE):
        parts = prefix.split(".")
        if event == "map_key" and (not prefix or (parts[-1] == "item" and parts.count("item") == 1)):
            fields[prefix].add(value)
        has_plain_values |= event == "string" and len(parts) == 1
    if not has_plain_values:  # the outermost object is no record, but a wrapper or a table by columns
        fields.pop("", None)
    if not fields:
        raise UserError(f'{source.path} holds no list of records, such as [{{"title": "Mug"}}]')
    return max(
        fields, key=lambda prefix: (count_wanted(fields[prefix], wanted), bool(prefix), len(fields[prefix]))
    )


def _document_objects(source: Source, prefix: str) -> Iterator[dict[str, Any]]:
    for number, record in enumerate(_parse_document(source, ijson.items, prefix), start=1):
        if not isinstance(record, dict):
            raise UserError(f"{source.path}, item {number}: not a record with named fields")
        yield record
