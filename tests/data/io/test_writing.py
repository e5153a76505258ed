import json
import tracemalloc
from collections import deque

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.io.cells import cell_text, guarded, unguarded
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.io.writing import chunked, write_table
from pgmwn_fast.errors import UserError

cells = st.text(st.characters(codec="utf-8")) | st.sampled_from(
    ["007", "NA", "null", "=1+1", "#N/A", "a\r\nb"]
)


@pytest.mark.parametrize("name", ["a.csv", "a.TSV.gz", "a.xlsx", "a.json", "a.jsonl", "a.parquet"])
@given(st.lists(cells, min_size=1, max_size=6))
def test_any_text_comes_back(tmp_path, name, texts):
    records = [[str(number), text] for number, text in enumerate(texts)]
    assert write_table(tmp_path / name, ["id", "title"], records, exact=True) == 0
    assert [list(map(cell_text, record)) for record in open_table(tmp_path / name).records()] == records


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-2+3", "@SUM(A1)", " \t=A1", "-50% mug", '=""'])
def test_formulas_are_guarded_and_come_back(text):
    assert guarded(text) == f"'{text}"
    assert unguarded(guarded(text)) == text


@pytest.mark.parametrize("text", ["-1.5", "+49", "-1,5", "-1e-05", "-5%", "-", "--", "a=b", "007", "'tis"])
def test_numbers_and_plain_text_are_left_alone(text):
    assert guarded(text) == unguarded(text) == text


def test_only_text_beyond_ascii_brings_a_byte_order_mark(tmp_path):
    for title, exact, content in [
        ("a", False, "t\r\na"),
        ("é", False, "\ufefft\r\né"),
        ("é", True, "t\r\né"),
    ]:
        write_table(tmp_path / "a.csv", ["t"], [[title]], exact)
        assert (tmp_path / "a.csv").read_bytes() == f"{content}\r\n".encode()


def test_a_workbook_stores_text_as_text_and_cuts_nothing(tmp_path):
    write_table(tmp_path / "a.xlsx", list("abcd"), [["=1+1", "007", 0.5, 10**17 + 1]])
    stored = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(tmp_path / "a.xlsx").active[2]]
    assert stored == [("=1+1", "s"), ("007", "s"), (0.5, "n"), ("100000000000000001", "s")]
    with pytest.raises(UserError, match="row 1 has a cell over"):
        write_table(tmp_path / "a.xlsx", ["a"], [["x" * 40_000]])


def test_json_keeps_values_and_columns_that_share_a_name(tmp_path):
    write_table(tmp_path / "a.jsonl", ["a", "a", "a_2"], [[1.5, float("nan"), {"b": [1]}]])
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"a": 1.5, "a_3": None, "a_2": {"b": [1]}}


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_memory_does_not_follow_the_size_of_a_file(tmp_path, name):
    tracemalloc.start()
    try:
        write_table(tmp_path / name, ["id", "title"], ([number, "mug " * 5000] for number in range(1000)))
        (last,) = deque(open_table(tmp_path / name, every_column=True).records(), maxlen=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cell_text(last[0]) == "999"
    assert peak < (tmp_path / name).stat().st_size / 2


def test_long_records_come_in_shorter_chunks():
    assert [len(chunk) for chunk in chunked([["a" * 9_000_000]] * 3)] == [2, 1]
    assert [len(chunk) for chunk in chunked([["a"]] * 5000)] == [4096, 904]
