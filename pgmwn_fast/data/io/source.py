"""Opens a file as bytes or as text in the right encoding, and defines what every format makes of them."""

import gzip
import io
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import chardet

from pgmwn_fast.data.limits import MAX_CELL_CHARACTERS, check_expansion
from pgmwn_fast.errors import UserError

# What spreadsheets save. Among all known encodings, a few accents are too little to choose by.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "mac-roman", "cp874", "cp932", "cp949", "gb18030", "big5"),
    *(f"cp{number}" for number in range(1250, 1258)),
)
_SAMPLE_BYTES = 100_000
_BLOCK = 1 << 20
_LINES_AT_ONCE = 32


@dataclass(frozen=True)
class FileOptions:
    """The user's answers to what a file may leave in doubt."""

    encoding: str | None = None
    sheet: str | None = None
    products: Path | None = None
    """A file with the text of the products that this one names by id."""


DEFAULT_OPTIONS = FileOptions()


class Content(NamedTuple):
    header: list[str]
    records: Callable[[Sequence[int]], Iterator[Sequence[Any]]]
    """Goes through the file again, and gives each record's cells in these columns."""
    description: str
    has_header_row: bool = False
    """Whether the names come from a row of the file, which could also be its first product."""


class _Gunzipped(gzip.GzipFile):
    """Unpacks a file, and stops as soon as the part that was read has grown past the limit."""

    def __init__(self, path: Path, packed: IO[bytes]) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._path, self._packed, self._size = path, packed, path.stat().st_size

    def read(self, size: int | None = -1) -> bytes:
        self._check_size()
        return super().read(size)

    def readinto(self, buffer: Any) -> int:
        self._check_size()
        return super().readinto(buffer)

    def _check_size(self) -> None:
        check_expansion(self._path, min(self._packed.tell(), self._size), self.tell())


@dataclass(frozen=True)
class Source:
    path: Path
    options: FileOptions
    member: str | None = None
    """The file to read, if `path` is a zip archive."""

    @property
    def suffix(self) -> str:
        return Path((self.member or self.path.name).lower().removesuffix(".gz")).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file: Any = stack.enter_context(self.path.open("rb"))
            if self.member:
                file = stack.enter_context(ZipFile(file).open(self.member))
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            yield io.BufferedReader(_Gunzipped(self.path, file), _BLOCK) if is_gzip else file

    @contextmanager
    def open_text(self, newline: str = "") -> Iterator[IO[str]]:
        with self.open() as file:
            yield io.TextIOWrapper(file, self.encoding, newline=newline)

    def lines(self, newline: str = "") -> Iterator[str]:
        return chain.from_iterable(self._line_batches(newline))

    def _line_batches(self, newline: str) -> Iterator[list[str]]:
        with self.open_text(newline) as file:
            lines = iter(partial(file.readline, MAX_CELL_CHARACTERS + 1), "")
            for start in count(1, _LINES_AT_ONCE):
                batch = list(islice(lines, _LINES_AT_ONCE))
                if not batch:
                    return
                longest = max(batch, key=len)
                if len(longest) > MAX_CELL_CHARACTERS:
                    number = start + batch.index(longest)
                    raise UserError(
                        f"{self.path}, line {number}: over the limit of {MAX_CELL_CHARACTERS:,} characters"
                    )
                yield batch

    @cached_property
    def head(self) -> str:
        with self.open_text() as file:
            return file.read(_BLOCK)

    @cached_property
    def encoding(self) -> str:
        name = self.options.encoding or self._detected_encoding()
        try:
            return "utf-8-sig" if "é".encode(name, "ignore") == "é".encode() else name
        except LookupError:
            raise UserError(f"--encoding {name} is not a text encoding: try utf-8 or cp1252") from None

    def _detected_encoding(self) -> str:
        sample = self._beyond_ascii()
        name = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
        if name is None:
            raise UserError(f"{self.path} is not text or a known format. If it is text, give its --encoding")
        as_utf8 = sample.decode("utf-8", "replace")
        wrong = as_utf8.count("\ufffd")
        if not name.startswith("utf") and len(re.findall(r"[^\0-\x7f]", as_utf8)) > 2 * wrong:
            raise self.undecodable("utf-8")  # mostly UTF-8: any one encoding would garble a part
        return name

    def _beyond_ascii(self) -> bytes:
        """Collects the first lines or quoted cells that are not plain ASCII, however far into the file they are."""
        sample = rest = b""
        with self.open() as file:
            while len(sample) < _SAMPLE_BYTES and len(rest) <= _BLOCK:
                block = file.read(_BLOCK)
                if not block:
                    break
                if file.tell() == len(block) and block.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                    return block  # cutting it at single bytes would spoil it
                block = rest + block
                *pieces, rest = [b""] if block.isascii() else re.split(b'[\0-\x1f"]', block)
                sample += b"".join(piece + b"\n" for piece in pieces if not piece.isascii())
        return sample + rest

    def undecodable(self, encoding: str) -> UserError:
        place = ""
        if not encoding.startswith(("utf-16", "utf-32")):
            with self.open() as binary:
                file = io.TextIOWrapper(binary, encoding, "surrogateescape")
                for number, line in enumerate(iter(partial(file.readline, MAX_CELL_CHARACTERS), ""), start=1):
                    found = re.search("[\udc80-\udcff]", line)
                    if found:
                        before = line[max(found.start() - 30, 0) : found.start()]
                        place = f" on line {number}, after {before!r}"
                        break
        return UserError(
            f"{self.path} mixes encodings or is damaged: it is not {encoding.removesuffix('-sig').upper()}{place}. "
            'Mend it and save it as "CSV UTF-8", or give the --encoding of its titles (latin-1 reads any file)'
        )
