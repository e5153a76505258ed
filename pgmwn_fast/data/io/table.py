"""Opens any supported file as a header and a stream of records."""

import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from pgmwn_fast.data.columns import CATALOGUE_COLUMNS, Wanted, base_name, plain_name
from pgmwn_fast.data.io.delimited import read_delimited
from pgmwn_fast.data.io.fasttext import LABEL_WORD, read_fasttext
from pgmwn_fast.data.io.objects import read_objects
from pgmwn_fast.data.io.sheets import read_sheets
from pgmwn_fast.data.io.source import DEFAULT_OPTIONS, Content, FileOptions, Source
from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS, MAX_COLUMNS, check_expansion
from pgmwn_fast.errors import UserError

_JSON_START = re.compile(r"""\s*(\[\s*[{\]]|\{\s*["'}])""")
_XML_START = re.compile(
    rb"[\xef\xbb\xbf\xff\xfe\s]*<(\?xml|!DOCTYPE|html|table|rss|feed|products|items)\b", re.IGNORECASE
)
_NO_TABLE = re.compile(
    r"/$|(^|/)(\.|__MACOSX|readme|licen[cs]e)|\.(jpe?g|png|gif|webp|pdf|md)$", re.IGNORECASE
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl", ".ndjson", ".xml")
_OTHER_FORMATS = {
    b"%PDF": "a PDF file: export the table as CSV or xlsx",
    **dict.fromkeys(
        [b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!"],
        "compressed, but not by gzip or zip: unpack it",
    ),
}


@dataclass(frozen=True)
class Table:
    source: Source
    content: Content

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def header(self) -> list[str]:
        return self.content.header

    def records(self, columns: Sequence[int] | None = None) -> Iterator[Sequence[Any]]:
        """Yields each record's cells in `columns`, or in all. `cell_text` gives the text of one that is no string."""
        with _naming_causes(self.source):
            columns = range(len(self.header)) if columns is None else columns
            for number, record in enumerate(self.content.records(columns), start=1):
                for cell in record:
                    if type(cell) is str and len(cell) > MAX_CELL_CHARACTERS:
                        raise UserError(
                            f"{self.path}, row {number}: a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters"
                        )
                yield record

    @cached_property
    def _columns_named(self) -> dict[str, list[int]]:
        columns = defaultdict(list)
        for column, name in enumerate(self.header):
            columns[plain_name(name)].append(column)
        return columns

    def _matches(self, name: str) -> list[int]:
        matches = self._columns_named.get(plain_name(name), [])
        return [i for i in matches if self.header[i].strip() == name.strip()] or matches

    def find(self, names: Sequence[str]) -> int | None:
        """Returns the index of the first of `names` that is a column."""
        return next((index for name in names for index in self._matches(name)), None)

    def find_all(self, names: Sequence[str]) -> list[int]:
        """Returns the columns that have one of `names`, best first, and then those that have it with an addition."""
        exact = [column for name in names for column in self._matches(name)]
        rank = {plain_name(name): place for place, name in reversed(list(enumerate(names)))}
        alike = [column for column, name in enumerate(self.header) if base_name(name) in rank]
        alike.sort(
            key=lambda column: (rank[base_name(self.header[column])], "-en_" not in self.header[column])
        )
        return list(dict.fromkeys(exact + alike))

    def require(self, names: Sequence[str], option: str) -> int:
        """Finds a column as `find` does, and refuses none or several. `option` is how the user chooses another."""
        index = self.find(names)
        if index is None:
            raise UserError(f"{self.path} has no column {names[0]!r}. {self.offer_columns(option)}")
        return self.unique(index)

    def unique(self, index: int) -> int:
        """Refuses a column that shares its name with another."""
        count = len(self._matches(self.header[index]))
        if count > 1:
            raise UserError(
                f"{self.path} has {count} columns named {self.header[index]!r}: rename all but one"
            )
        return index

    def offer_columns(self, option: str) -> str:
        names = ", ".join(repr(column[:40]) for column in self.header[:60])
        return f"Its header has {names}{' and more' * (len(self.header) > 60)}: choose with {option}"


def open_table(
    path: Path,
    wanted: Wanted = CATALOGUE_COLUMNS,
    options: FileOptions = DEFAULT_OPTIONS,
    every_column: bool = False,
) -> Table:
    """Opens a file in the format that its content shows, since exports are often misnamed.

    JSON has no header, and a sheet may have columns with no name. Only a pass through the file finds them all, so the
    header is sure to be whole only with `every_column`. Otherwise the search ends with the `wanted` columns.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is a pipe or device: give a file")
    source = Source(path, options)
    with _naming_causes(source):
        content = _content(source, wanted, every_column)
    if len(content.header) > MAX_COLUMNS:
        raise UserError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}")
    return Table(source, content)


def _content(source: Source, wanted: Wanted, every_column: bool) -> Content:
    """Chooses the reader. Those with a library of their own are imported only when needed, which takes time."""
    signature = b"PAR1"
    if not source.path.is_dir():
        with source.open() as file:
            signature = file.read(4)
    if signature in _OTHER_FORMATS:
        raise UserError(f"{source.path} is {_OTHER_FORMATS[signature]}")
    if signature == b"PK\x03\x04":
        return _zip_content(source, wanted, every_column)
    if signature == b"\xd0\xcf\x11\xe0":
        from pgmwn_fast.data.io.xls import xls_sheets

        return read_sheets(source, "xls", xls_sheets(source), wanted, every_column)
    if signature == b"PAR1":
        from pgmwn_fast.data.io.parquet import read_parquet

        return read_parquet(source)
    with _naming_causes(source):
        return _text_content(source, wanted, every_column)


def _zip_content(source: Source, wanted: Wanted, every_column: bool) -> Content:
    with source.open() as file:
        packed = io.BytesIO(file.read())
    archive = ZipFile(packed)
    names = archive.namelist()
    # The stated sizes can be trusted, since zipfile reads no further.
    check_expansion(
        source.path, source.path.stat().st_size, sum(part.file_size for part in archive.infolist())
    )
    if any(part.flag_bits & 1 for part in archive.infolist()):
        raise UserError(f"{source.path} has a password: unpack it")
    if "[Content_Types].xml" in names:
        from pgmwn_fast.data.io.workbook import xlsx_sheets

        return read_sheets(source, "xlsx", xlsx_sheets(source, packed), wanted, every_column)
    if "content.xml" in names and "mimetype" in names:
        from pgmwn_fast.data.io.ods import ods_sheets

        return read_sheets(source, "ods", ods_sheets(source, archive), wanted, every_column)
    member = _member(source, names)
    content = _content(member, wanted, every_column)

    def records(columns: Sequence[int]) -> Iterator[Sequence[Any]]:
        with _naming_causes(member):
            yield from content.records(columns)

    return content._replace(records=records, description=f"{member.member} in a zip, {content.description}")


def _member(source: Source, names: Sequence[str]) -> Source:
    """Finds the one table in an archive, among pictures, notes and the files that macOS adds."""
    if source.member:
        raise UserError(f"{source.path} is an archive within an archive: unpack it")
    if source.options.sheet in names:
        return Source(source.path, replace(source.options, sheet=None), source.options.sheet)
    members = [replace(source, member=name) for name in names if not _NO_TABLE.search(name)]
    tables = [member for member in members if member.suffix in _TABLE_SUFFIXES] or members
    if len(tables) != 1:
        found = [table.member for table in tables[:20]]
        raise UserError(f"{source.path} holds {len(tables)} tables, {found}: choose one with --sheet")
    return tables[0]


def _text_content(source: Source, wanted: Wanted, every_column: bool) -> Content:
    with source.open() as file:
        is_xml = _XML_START.match(file.read(200).replace(b"\0", b""))  # it states its own encoding
    if is_xml:
        from pgmwn_fast.data.io.feed import read_feed

        return read_feed(source, wanted, every_column)
    head = source.head.lstrip()
    if not head:
        raise UserError(f"{source.path} is empty")
    if "\0" in head[:2]:
        raise UserError(f"{source.path} is not text, or is UTF-16 with no mark: try --encoding utf-16-le")
    if LABEL_WORD.search(head.partition("\n")[0]) and not _JSON_START.match(head):
        return read_fasttext(source)
    if _JSON_START.match(head) or source.suffix in (".json", ".jsonl", ".ndjson"):
        return read_objects(source, wanted, every_column)
    return read_delimited(source, wanted)


@contextmanager
def _naming_causes(source: Source) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise source.undecodable(source.encoding) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{source.path} is not a whole gzip or zip file: {error}") from None
    except (BadZipFile, NotImplementedError) as error:
        raise UserError(
            f"{source.path} is not a whole xlsx or ods workbook or zip archive: {error}"
        ) from None
