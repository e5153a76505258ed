import gzip
import json
import zipfile

import pytest

from pgmwn_fast.data import limits
from pgmwn_fast.data.io import workbook
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.io.writing import write_table
from pgmwn_fast.data.limits import (
    MAX_CELL_CHARACTERS,
    MAX_COLUMNS,
    MAX_FIELDS,
    MAX_NESTING,
    MAX_TEXT_CHARACTERS,
)
from pgmwn_fast.errors import UserError
from tests.data.io.test_reading import ROWS, parquet, read, xlsx


def nested(depth):
    return '{"title": "mug", "category": "Mugs", "extra": ' + "[" * depth + "]" * depth + "}"


def fields(count):
    return "".join(
        json.dumps({"title": "mug", "category": "a", f"key{number}": 1}) + "\n" for number in range(count)
    )


PAST_A_LIMIT = {
    "deep document": (lambda: f"[{nested(20_000)}]", "limit of 100 levels"),
    "deep line": (lambda: f"{nested(1)}\n{nested(MAX_NESTING)}\n", "line 2: .* limit of 100 levels"),
    "deeper line": (lambda: f"{nested(1)}\n{nested(20_000)}\n", "line 2: .* limit of 100 levels"),
    "endless string": (lambda: '[{"title": "' + "a" * 2 * MAX_CELL_CHARACTERS, "a value is over the limit"),
    "long literal": (lambda: "{'title': [" + "1," * 10**6 + "]}", "literal is over the limit"),
    "columns": (lambda: "title,category" + "," * MAX_COLUMNS, "more columns than the limit"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_with_that_limit(name, tmp_path):
    content, message = PAST_A_LIMIT[name]
    with pytest.raises(UserError, match=message):
        read(tmp_path, content())


def test_input_at_a_limit_is_read(tmp_path):
    assert read(tmp_path, f"{nested(MAX_NESTING - 1)}\n" * 2).titles == ["mug"] * 2
    assert read(tmp_path, f"title,category\n{'a' * 10**6},b\n").titles == ["a" * MAX_TEXT_CHARACTERS]


def test_a_new_field_on_each_row_is_refused_only_where_all_would_be_copied(tmp_path):
    assert len(read(tmp_path, fields(MAX_FIELDS))) == MAX_FIELDS
    with pytest.raises(UserError, match="more different fields than the limit"):
        open_table(tmp_path / "items", every_column=True)


@pytest.mark.parametrize(
    "pack",
    [
        lambda title: gzip.compress(f"title,category\n{title},b\n".encode() * 200),
        lambda title: parquet([{"title": title, "category": "b"}] * 200),
        lambda title: xlsx(
            Items=[["title", "category"], *([f"{number}{title}", "b"] for number in range(200))]
        ),
    ],
    ids=["gzip", "Parquet", "xlsx"],
)
def test_a_small_file_that_stands_for_a_huge_one_is_refused(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 10**6)
    monkeypatch.setattr(limits, "MAX_EXPANSION", 20)
    with pytest.raises(UserError, match="unpacks to over the limit"):
        read(tmp_path, pack("a" * 30_000))


def test_a_workbooks_strings_are_measured_before_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 100_000)
    (tmp_path / "book").write_bytes(xlsx(Items=ROWS))
    with zipfile.ZipFile(tmp_path / "book", "a") as book:
        book.writestr("xl/sharedStrings2.xml", "<si>" * 25_000)
    with pytest.raises(UserError, match="strings over the limit"):
        open_table(tmp_path / "book")


def test_thousands_of_unnamed_columns_get_names(tmp_path):
    write_table(tmp_path / "a.jsonl", [""] * 16_000, [range(16_000)])
    assert json.loads((tmp_path / "a.jsonl").read_text())["_16000"] == 15_999
