"""Reads XML product feeds, such as Google Merchant's in RSS or Atom."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pgmwn_fast.data.columns import Wanted
from pgmwn_fast.data.io.markup import local_name, release, xml_events
from pgmwn_fast.data.io.objects import objects_content
from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.errors import UserError

_PRODUCT_TAGS = ("item", "entry", "product", "offer", "shopitem")
_GOOGLE = "{http://base.google.com/"


def read_feed(source: Source, wanted: Wanted, every_column: bool) -> Content:
    return objects_content(source, lambda: _products(source), "XML feed", wanted, every_column)


def _products(source: Source) -> Iterator[dict[str, Any]]:
    product, count = None, 0
    with source.open() as file:
        for event, element in xml_events(file, source.path):
            if product is None and event == "start" and local_name(element.tag).lower() in _PRODUCT_TAGS:
                product = element
            elif event == "end" and element is product:
                yield _fields(product)
                release(product)
                product, count = None, count + 1
    if not count:
        raise UserError(
            f"{source.path} is XML or HTML with no <item>, <entry> or <product>: export the table as CSV or xlsx"
        )


def _fields(product: Any) -> dict[str, Any]:
    """Maps each child's name to its text. Several texts, such as product types, are a list of one-item lists."""
    plain: dict[str, list[str]] = defaultdict(list)
    googles: dict[str, list[str]] = defaultdict(list)
    for child in product.iterchildren("*"):
        text = " ".join(filter(None, map(str.strip, child.itertext()))) or child.get("href", "")
        texts = googles if text and child.tag.startswith(_GOOGLE) else plain
        texts[local_name(child.tag)].append(text)
    fields: dict[str, Any] = {local_name(name): value for name, value in product.items()}
    for name, values in (plain | googles).items():  # Atom has an id of its own, beside g:id
        fields[name] = values[0] if len(values) == 1 else [[value] for value in values]
    return fields
