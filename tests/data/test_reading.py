import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import category_indices, category_names, read_catalogue
from pgmwn_fast.errors import UserError

CLEAN = 'title,category\n"Mug, 12"" tall",Mugs\nNA,007\nCafé crème,null\n'


def read(tmp_path, content, *columns, name="items.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_catalogue(path, *columns)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        "Export of 3 May,\n,\n" + CLEAN,
        CLEAN.replace("title,category", " Product_Title , CATEGORY"),
        'title;category;\n"Mug, 12"" tall";Mugs;\nNA;007;\nCafé crème; null ;\n',
        'title\tcategory\nMug, 12" tall\tMugs\nNA\t007\nCafé crème\tnull',
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, content):
    catalogue = read(tmp_path, content)
    assert catalogue.titles == ['Mug, 12" tall', "NA", "Café crème"]
    assert catalogue.labels == ["Mugs", "007", "null"]


def test_gzip(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), name="items.csv.gz") == read(tmp_path, CLEAN)


def test_skipped_records_count_in_row_numbers_and_text_columns_join(tmp_path):
    catalogue = read(
        tmp_path, "SKU,brand,name,kind\n01,A,mug,x\n02,,,x\n03,B,cup\n04,,pot,y\n", ["brand", "name"], "kind"
    )
    assert (catalogue.titles, catalogue.row_numbers, catalogue.rows_read) == (["A mug", "pot"], [1, 4], 4)
    assert (catalogue.id_column, catalogue.ids) == ("SKU", ["01", "04"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("title,category\n", "no row with both"),
        ("title,kind\na,b\n", "no column 'category'.*'title', 'kind'.*--label-column"),
        ("what,category\na,b\n", "no column 'title'.*--text-column"),
        ("title,category,category\na,b,c\n", "2 columns named 'category'"),
        ("title,category\na,b\nmug, red,Mugs\n", "line 3: 3 cells"),
        ('title,category\n"mug,Mugs\ncup,Cups\n', "line 2.*quote"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


cells = st.text(st.characters(codec="utf-8"), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_any_text_survives(tmp_path, rows, separator):
    with (tmp_path / "items.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("title", "category"), *rows])
    catalogue = read_catalogue(tmp_path / "items.csv")
    assert list(zip(catalogue.titles, catalogue.labels, strict=True)) == rows


def test_spellings_of_a_label_are_one_category():
    names = category_names(["café", "Cafe\u0301", "café", "Tea  Pots"])
    assert names == ["café", "Tea  Pots"]
    assert category_indices(["CAFÉ", "tea pots", "new", "New", "other"], names).tolist() == [0, 1, 2, 2, 3]
