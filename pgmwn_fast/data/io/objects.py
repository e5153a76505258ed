"""Reads records with named fields: JSON, JSON Lines, and the Python literals of Amazon's 2014 metadata."""

import ast
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import ijson

from pgmwn_fast.data.columns import TEXT_NAMES, Wanted, count_wanted, plain_name
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS, MAX_FIELDS, MAX_LITERAL_CHARACTERS, MAX_NESTING
from pgmwn_fast.errors import UserError

Objects = Callable[[], Iterator[dict[str, Any]]]

_RECORDS_TO_SAMPLE = 1000
_PRODUCT_LISTS = ("products", "product", "items", "produtos", "productos", "produits", "produkte")
_BLOCK = 1 << 18  # the parser reads an unfinished string anew with each block


def read_objects(source: Source, wanted: Wanted, every_column: bool) -> Content:
    objects: Objects
    first, *others = re.split("[\r\n]", source.head.strip(), maxsplit=1)  # U+2028 ends no line
    if first.startswith("{'"):
        objects, description = lambda: _line_objects(source, _literal), "a Python literal on each line"
    elif first[0] + first.rstrip()[-1] == "{}" and (others or source.suffix in (".jsonl", ".ndjson")):
        objects, description = lambda: _line_objects(source, json.loads), "JSON Lines"
    else:
        prefix = _records_prefix(source, wanted)
        objects, description = lambda: _document_objects(source, prefix), "JSON"
        if "." in prefix:
            description += f", list {_list_name(prefix)!r}"
    return objects_content(source, objects, description, wanted, every_column)


def objects_content(
    source: Source, objects: Objects, description: str, wanted: Wanted, every_column: bool
) -> Content:
    """Lays records out as a table. A record may lack a field, so the header is the union of their fields."""
    fields: dict[str, None] = {}
    wanted_names = {plain_name(name) for names in wanted for name in names}
    for count, record in enumerate(objects(), start=1):
        takes_all = every_column or count <= _RECORDS_TO_SAMPLE
        if not record.keys() <= fields.keys():
            fields |= {name: None for name in record if takes_all or plain_name(name) in wanted_names}
        if len(fields) > MAX_FIELDS:
            raise UserError(f"{source.path} has more different fields than the limit of {MAX_FIELDS:,}")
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


def _too_deep(place: object) -> UserError:
    return UserError(f"{place}: lists and objects are nested over the limit of {MAX_NESTING} levels")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, list | tuple | dict)]
        if not level:
            return False
    return True


def _line_objects(source: Source, parse: Callable[[str], Any]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(source.lines(), start=1):
        if line.isspace():
            continue
        place = f"{source.path}, line {number}"
        if parse is _literal and len(line) > MAX_LITERAL_CHARACTERS:
            raise UserError(
                f"{place}: a Python literal is over the limit of {MAX_LITERAL_CHARACTERS:,} characters"
            )
        try:
            record = parse(line.lstrip("\ufeff"))
        except RecursionError:
            raise _too_deep(place) from None
        except (ValueError, SyntaxError, TypeError, MemoryError) as error:
            reason = getattr(error, "msg", type(error).__name__)
            raise UserError(f"{place}: not a whole JSON record ({reason})") from None
        if not isinstance(record, dict) or (
            parse is _literal and not all(type(key) is str for key in record)
        ):
            raise UserError(f"{place}: not a record with named fields")
        if line.count("[") + line.count("{") > MAX_NESTING and _is_too_deep(record):
            raise _too_deep(place)
        yield record


def _parse_document(source: Source, parse: Callable[..., Iterator[Any]], *arguments: str) -> Iterator[Any]:
    pending = 0  # characters read since the parser last gave something

    def read(size: int) -> bytes:
        nonlocal pending
        if parse is ijson.basic_parse and pending > MAX_CELL_CHARACTERS + _BLOCK:
            raise UserError(f"{source.path}: a value is over the limit of {MAX_CELL_CHARACTERS:,} characters")
        pending += size
        return file.read(size).encode()

    with source.open_text() as file:
        options = {"multiple_values": True, "allow_comments": True, "buf_size": _BLOCK}
        try:
            for item in parse(SimpleNamespace(read=read), *arguments, **options):
                pending = 0
                yield item
        except ijson.JSONError as error:
            reason = " ".join(str(error).replace("(right here) ------^", "").split())
            raise UserError(f"{source.path} is not valid JSON: {reason}") from None


def _record_places(source: Source) -> tuple[dict[str, set[str]], int]:
    """Goes through a document within the limits, and returns the fields at each place, and the number of top values.

    A place is the top, or a list that lies in no other list. It is written as ijson's prefix.
    """
    fields: dict[str, set[str]] = defaultdict(set)
    top_objects, has_plain_values = 0, False
    keys: list[str | None] = []  # the way to the current value, with None for a list
    lists, place, record_depth = 0, "", 0
    for event, value in _parse_document(source, ijson.basic_parse):
        if event == "map_key":
            keys[-1] = value
            if len(keys) == record_depth:
                fields[place].add(value)
            elif len(keys) == 1:
                fields[""].add(value)
        elif event in ("start_map", "start_array"):
            if event == "start_array" and not lists:
                place, record_depth = ".".join([*map(str, keys), "item"]), len(keys) + 2
            keys.append(None)
            lists += event == "start_array"
            top_objects += len(keys) == 1
            if len(keys) > MAX_NESTING:
                raise _too_deep(source.path)
        elif event in ("end_map", "end_array"):
            keys.pop()
            lists -= event == "end_array"
            record_depth = record_depth if lists else 0
        elif event == "string" and len(keys) == 1:
            has_plain_values = True
    if not has_plain_values:  # the outermost object is no record, but a wrapper or a table by columns
        fields.pop("", None)
    return fields, top_objects


def _records_prefix(source: Source, wanted: Wanted) -> str:
    """Finds where the records are, in ijson's notation. A shop's API wraps them, as in {"products": [...]}."""
    fields, top_objects = _record_places(source)
    if not fields:
        raise UserError(f'{source.path} holds no list of records, such as [{{"title": "Mug"}}]')
    lists = {_list_name(prefix): prefix for prefix in fields if prefix}
    if source.options.sheet in lists:
        return lists[source.options.sheet]
    matches = {prefix: count_wanted(names, wanted) for prefix, names in fields.items()}
    # The outermost object may be a product, with lists of its own.
    if "" in fields and (top_objects > 1 or all(matches[""] > matches[prefix] for prefix in lists.values())):
        return ""
    return _list_of_products(source, lists, fields, wanted)


def _list_of_products(
    source: Source, lists: dict[str, str], fields: dict[str, set[str]], wanted: Wanted
) -> str:
    """Chooses among several lists. Brands and categories have names too, so a list's own name counts first."""

    def merit(name: str) -> tuple[int, ...]:
        names = fields[lists[name]]
        has_text = count_wanted(names, [wanted[0], TEXT_NAMES]) > 0
        is_named = plain_name(name.rpartition(".")[2]) in _PRODUCT_LISTS
        return has_text, is_named, count_wanted(names, wanted[:2])

    best = max(map(merit, lists))
    equals = [name for name in lists if merit(name) == best]
    if len(equals) > 1:
        raise UserError(
            f"{source.path} has several lists that could be the products, {equals[:20]}: name one with --sheet"
        )
    return lists[equals[0]]


def _list_name(prefix: str) -> str:
    return prefix.removesuffix(".item")


def _document_objects(source: Source, prefix: str) -> Iterator[dict[str, Any]]:
    for number, record in enumerate(_parse_document(source, ijson.items, prefix), start=1):
        if not isinstance(record, dict):
            raise UserError(f"{source.path}, item {number}: not a record with named fields")
        yield record
