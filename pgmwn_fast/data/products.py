"""Joins a file of query-product pairs with a file of products, as ESCI comes."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgmwn_fast.data.columns import LOCALE_NAMES, PRODUCT_ID_NAMES, Wanted
from pgmwn_fast.data.io.cells import cell_text, join_text
from pgmwn_fast.data.io.source import Content
from pgmwn_fast.data.io.table import Table, open_table
from pgmwn_fast.errors import UserError

_CHARACTERS_PER_CELL = 4000  # more than 512 tokens hold

logger = logging.getLogger(__name__)


def with_products(pairs: Table, path: Path | None, wanted: Wanted) -> Table:
    """Returns `pairs`, followed by those `wanted` columns that it lacks and the products file has.

    Rows are matched by product id, and by locale if both files have one. A pair with no product gets empty cells.
    """
    if path is None:
        return pairs
    lacking = [names for names in wanted if pairs.find(names) is None]
    if not lacking:
        return pairs
    products = open_table(path, [PRODUCT_ID_NAMES, *lacking], replace(pairs.source.options, sheet=None), True)
    added = [column for column in map(products.find, lacking) if column is not None]
    keys = [PRODUCT_ID_NAMES]
    if pairs.find(LOCALE_NAMES) is not None and products.find(LOCALE_NAMES) is not None:
        keys.append(LOCALE_NAMES)
    own_keys, product_keys = (_key_columns(table, keys) for table in (pairs, products))

    # Only the products that some pair names are kept.
    rows_of = Counter(map(_key, pairs.records(own_keys)))
    cells_of: dict[tuple[str, ...], list[str] | None] = dict.fromkeys(rows_of)
    for record in products.records(product_keys + added):
        key = _key(record[: len(keys)])
        if key in cells_of:
            cells = [join_text([cell])[:_CHARACTERS_PER_CELL] for cell in record[len(keys) :]]
            if cells_of[key] not in (None, cells):
                raise UserError(f"{path} has different rows for the product {' in '.join(map(repr, key))}")
            cells_of[key] = cells
    unjoined = [key for key in rows_of if cells_of[key] is None]
    if unjoined:
        message = "%s: %d rows name a product that %s lacks, such as %r."
        logger.warning(message, pairs.path, sum(rows_of[key] for key in unjoined), path, unjoined[0][0])

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        blank = [""] * len(added)
        for record in pairs.records():
            whole = [*record, *(cells_of[_key([record[column] for column in own_keys])] or blank)]
            yield [whole[column] for column in columns]

    header = [*pairs.header, *(products.header[column] for column in added)]
    return Table(pairs.source, Content(header, records, f"{pairs.content.description}, joined with {path}"))


def _key_columns(table: Table, keys: Wanted) -> list[int]:
    if table.find(PRODUCT_ID_NAMES) is None:
        raise UserError(
            f"--products needs a column {PRODUCT_ID_NAMES[0]!r} in both files, and {table.path} has none"
        )
    return [table.require(names, "--products") for names in keys]


def _key(cells: Sequence[Any]) -> tuple[str, ...]:
    product, *locale = (cell_text(cell).strip() for cell in cells)
    return product, *map(str.casefold, locale)
