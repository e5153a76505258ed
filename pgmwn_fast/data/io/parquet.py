"""Reads a Parquet file or a folder of them, a batch of rows at a time and only the columns that are asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from pgmwn_fast.data.io.source import Content, Source
from pgmwn_fast.data.limits import check_expansion
from pgmwn_fast.errors import UserError

_BATCH_ROWS = 64  # a long value is stored once, and unpacked for every row that has it


def read_parquet(source: Source) -> Content:
    is_folder = source.path.is_dir()
    shards = _shards(source) if is_folder else [(source, {})]
    fields: dict[str, None] = {}
    for shard, partition in shards:
        with _open_parquet(shard) as parquet:
            fields |= dict.fromkeys([*parquet.schema_arrow.names, *partition])
    header = list(fields)

    def records(columns: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        for shard, partition in shards:
            yield from _records(shard, [header[column] for column in columns], partition)

    return Content(header, records, f"Parquet, {len(shards)} files" if is_folder else "Parquet")


def _shards(folder: Source) -> list[tuple[Source, dict[str, str]]]:
    """Lists the files, each with the cells that its folders stand for, as in `category=Mugs/part-0.parquet`."""
    shards = []
    for path in sorted(filter(Path.is_file, folder.path.rglob("*"))):
        parts = path.relative_to(folder.path).parts
        is_hidden = any(part.startswith((".", "_")) for part in parts)
        if path.suffix.lower() in (".parquet", ".parq", ".pq") and not is_hidden:
            pairs = (part.replace("__HIVE_DEFAULT_PARTITION__", "").partition("=") for part in parts[:-1])
            partition = {unquote(name): unquote(value) for name, sign, value in pairs if sign}
            shards.append((replace(folder, path=path), partition))
    if not shards:
        raise UserError(f"{folder.path} is a folder with no .parquet file: give a file")
    return shards


def _records(shard: Source, names: list[str], partition: dict[str, str]) -> Iterator[tuple[Any, ...]]:
    with _open_parquet(shard) as parquet:
        stored = set(names).intersection(parquet.schema_arrow.names)
        packed, unpacked = shard.path.stat().st_size, 0
        for batch in parquet.iter_batches(_BATCH_ROWS, columns=list(stored), use_threads=False):
            unpacked += batch.get_total_buffer_size()
            check_expansion(shard.path, packed, unpacked)
            columns = (
                batch[name].to_pylist() if name in stored else [partition.get(name)] * len(batch)
                for name in names
            )
            yield from zip(*columns, strict=True)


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
