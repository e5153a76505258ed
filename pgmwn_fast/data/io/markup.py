"""Streams the elements of an XML file, with entities off."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lxml import etree

from pgmwn_fast.errors import UserError


def xml_events(file: IO[bytes], path: Path) -> Iterator[tuple[str, Any]]:
    """Yields "start" and "end" with each element. libxml2 refuses deep nesting and huge texts by itself."""
    events = etree.iterparse(
        file, ("start", "end"), resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        first = next(events)
        declarations = first[1].getroottree().docinfo.internalDTD
        if declarations is not None and declarations.entities():
            raise UserError(f"{path} declares XML entities, which are never expanded: export it without them")
        yield first
        yield from events
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path} is not valid XML, or is over a limit: {error.msg}") from None


def local_name(name: str) -> str:
    return name.rpartition("}")[2]


def release(element: Any) -> None:
    """Frees an element that has been read, and those before it."""
    element.clear()
    while element.getprevious() is not None:
        del element.getparent()[0]
