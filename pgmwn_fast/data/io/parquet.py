"""Reads Parquet, a batch of rows at a time and only the columns that are asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import check_expansion
from pgmwn_fast.errors import UserError

_BATCH_ROWS = 64  # a long value is stored once, and unpacked for every row that has it


def read_parquet(source: Source) -> Content:
    with _open_parquet(source) as parquet:
        header = parquet.schema_arrow.names

    def records(columns: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        names = [header[column] for column in columns]
        with _open_parquet(source) as parquet:
            packed, unpacked = source.path.stat().st_size, 0
            for batch in parquet.iter_batches(
                _BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False
            ):
                unpacked += batch.get_total_buffer_size()
                check_expansion(source.path, packed, unpacked)
                yield from zip(*(batch[name].to_pylist() for name in names), strict=True)

    return Content(header, records, "Parquet")


@contextmanager
def _open_parquet(source: Source) -> Iterator[Any]:
    with source.open() as file:
        try:
            # With a buffer, a row group is not read whole.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except UserError:
            raise
        except (pyarrow.ArrowException, KeyError, OSError, ValueError) as error:
            raise UserError(f"{source.path} cannot be read as Parquet: {error}") from None
