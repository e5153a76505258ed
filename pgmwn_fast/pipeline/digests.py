"""Gives contents a short name, to tell whether they have changed."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

_ITEMS_AT_ONCE = 16_384


def digest(value: object) -> str:
    """Hashes a value whose `repr` is complete and the same in every process: no arrays and no sets."""
    sha = hashlib.sha256()
    for piece in _repr_in_pieces(value):
        sha.update(piece.encode())
    return sha.hexdigest()[:16]


def _repr_in_pieces(value: object) -> Iterator[str]:
    """Yields `repr(value)` piece by piece, since that of a large catalogue would take gigabytes at once."""
    if is_dataclass(value):
        yield f"{type(value).__qualname__}("
        for number, field in enumerate(field for field in fields(value) if field.repr):
            yield f"{', ' * bool(number)}{field.name}="
            yield from _repr_in_pieces(getattr(value, field.name))
        yield ")"
    elif isinstance(value, list):
        yield "["
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ", " * bool(start) + repr(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield repr(value)
