import csv
import gzip
import io
import json
import logging
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data import label_column
from pgmwn_fast.data.catalogue import category_names, read_catalogue
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.data.limits import MAX_CATEGORIES, MAX_CELL_CHARACTERS, MAX_LABEL_CHARACTERS
from pgmwn_fast.data.reading import DEFAULT_READING, Reading
from pgmwn_fast.errors import UserError

CLEAN = 'title,category\n"Mug, 12"" tall",Mugs\nNA,007\nCafé crème,null\n'
ROWS = list(csv.reader(io.StringIO(CLEAN)))
RECORDS = list(csv.DictReader(io.StringIO(CLEAN)))


def read(tmp_path, content, reading=DEFAULT_READING, **options):
    """The name says nothing of the format."""
    path = tmp_path / "items"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_catalogue(path, reading, FileOptions(**options))


def xlsx(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for row in sheet.iter_rows():
            for cell in row:
                cell.number_format = "000" if cell.value == 7 else "General"
    book.save(file)
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


SAVED = {
    "clean": CLEAN,
    "Excel's UTF-8": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r").encode("mac-roman"),
    "Windows": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode("cp1252")),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,\n"),
    "heading": "Export of 3 May,\nName,Our shop\n,\n" + CLEAN,
    "joined exports": CLEAN.replace("NA", "title,category\nNA"),
    "header spelling": CLEAN.replace("title,category", " productTitle , CATEGORÍA"),
    "semicolons": 'sep=;\ntitle;category;\n"Mug, 12"" tall";Mugs;\nNA;007;\nCafé crème; null ;\n',
    "spaces": 'category, title\nMugs, "Mug, 12"" tall"\n007, NA\nnull, Café crème\n',
    "tabs": 'title\tcategory\nMug, 12" tall\tMugs\nNA\t007\nCafé crème\tnull',
    "JSON": json.dumps(RECORDS, indent=1),
    "wrapped JSON": json.dumps({"name": "shop", "tags": [{"name": "new"}], "data": {"products": RECORDS}}),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "Python literals": gzip.compress("\n".join(map(repr, RECORDS)).encode()),
    "fastText": '__label__Mugs Mug, 12" tall\nno label\rhere\nNA __label__007\r\n__label__null\tCafé crème',
    "old Mac fastText": '__label__Mugs Mug, 12" tall\r__label__007 NA\r__label__null Café crème\r',
    "Parquet": parquet(RECORDS),
    "xlsx": xlsx(Notes=[["Name"]], Items=[["Export"], [], *ROWS[:2], [], ["NA", 7, "a note"], ROWS[3]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_alike(tmp_path, name):
    catalogue = read(tmp_path, SAVED[name])
    assert catalogue.titles == ['Mug, 12" tall', "NA", "Café crème"]
    assert catalogue.labels == ["Mugs", "007", "null"]


@pytest.mark.parametrize(
    ("encoding", "title"),
    [
        ("cp1252", "Größe XL Mütze"),
        ("cp1251", "Чайник электрический"),
        ("cp1250", "Żółta łyżka do herbaty ze stali nierdzewnej"),
        ("cp932", "電気ケトル"),
        ("gbk", "电热水壶 厨房电器"),
        ("utf-16", "電気ケトル"),
    ],
)
def test_an_encoding_is_found_however_late_it_shows(tmp_path, encoding, title):
    content = "title,category\n" + f"{'mug ' * 500},Mugs\n" * 600 + f"{title},Other\n"
    assert read(tmp_path, content.encode(encoding)).titles[-1] == title


def test_options_settle_what_a_file_leaves_in_doubt(tmp_path):
    assert read(tmp_path, "title,category\nşişe,a\n".encode("cp1254"), encoding="cp1254").titles == ["şişe"]
    assert read(tmp_path, xlsx(May=ROWS, June=[ROWS[0], ROWS[2]]), sheet="june").titles == ["NA"]
    with pytest.raises(UserError, match="not a text encoding"):
        read(tmp_path, CLEAN, encoding="base64")


def test_quote_marks_and_commas_are_text_where_nothing_was_quoted(tmp_path):
    assert read(tmp_path, 'title\tcategory\n"Big" mug\tMugs\n"Odd\tCups\n').titles == ['"Big" mug', '"Odd']
    (tmp_path / "titles.csv").write_text('title\nMug, red\n\n"Cup, blue"\n\n')
    assert list(open_table(tmp_path / "titles.csv").records()) == [["Mug, red"], [""], ["Cup, blue"]]


def test_skipped_records_count_in_row_numbers_and_text_columns_join(tmp_path):
    content = "SKU,brand,name,kind\n01,A,mug,x\n02,,,x\n03,B,cup\n04,,pot,y\n"
    catalogue = read(tmp_path, content, Reading(["brand", "name"], "kind", group_column="Brand"))
    assert (catalogue.titles, catalogue.row_numbers, catalogue.rows_read) == (["A mug", "pot"], [1, 4], 4)
    assert (catalogue.id_column, catalogue.ids, catalogue.groups) == ("SKU", ["01", "04"], ["A", ""])


def test_values_that_are_not_strings_become_text(tmp_path):
    records = [{"title": ["tea", "pot"], "category": 7.0}, {"title": "cut \ud83d", "category": float("nan")}]
    records += [{"title": "cut \ud83d", "category": {"id": 1, "name": "Mugs"}}]
    catalogue = read(tmp_path, "\n".join(map(json.dumps, [{"title": "new"}] * 2500 + records)))
    assert (catalogue.titles, catalogue.labels) == (["tea pot", "cut \ufffd"], ["7", "Mugs"])


def test_every_column_includes_those_with_no_name(tmp_path):
    (tmp_path / "items").write_bytes(SAVED["xlsx"])
    assert list(open_table(tmp_path / "items", every_column=True).records())[2] == ["NA", "007", "a note"]


def test_only_columns_that_were_found_may_change_their_names(tmp_path):
    found, named = (read(tmp_path, CLEAN, reading).reading for reading in (Reading(), Reading(["title"])))
    assert read(tmp_path, "Name,Label\nmug,Mugs\n", found.for_other_file()).titles == ["mug"]
    with pytest.raises(UserError, match="no column 'title'"):
        read(tmp_path, "Name,Label\nmug,Mugs\n", named.for_other_file())


def test_the_choice_is_shown_and_a_text_that_gives_the_label_away_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    read(tmp_path, "Type,Name,Categories,Label\nmugs,Tall mug,Home > Mugs,x\n", Reading(["name", "type"]))
    assert "Text: Name + Type. Label: Categories." in caplog.text
    assert "'Tall mug mugs' -> 'Home > Mugs'" in caplog.text and "To use 'Label'" in caplog.text
    assert "'Type' mostly equals the label" in caplog.text and "'Name' mostly" not in caplog.text


BAD = [
    ("", "is empty"),
    ("title,category\n", "no row with both"),
    ("title,type\na,b\n", "no column 'category'.*'title', 'type'.*--label-column"),
    ("Title,Product Category,Type\na,,b\n", "no label in column 'Product Category'.*'Type'.*--label-column"),
    ("what,category\na,b\n", "no column 'title'.*--text-column"),
    ("title,category,category\na,b,c\n", "2 columns named 'category'"),
    ("title,category\na,b\nmug, red,Mugs\n", "line 3: 3 cells"),
    ('title,category\n"mug,Mugs\ncup,Cups\n', "line 2.*quote"),
    (CLEAN.encode() * 3 + "thé,Tea\n".encode("cp1252"), "mixes encodings.*line 13, after 'th'"),
    (CLEAN.encode("utf-16-le"), "--encoding"),
    (gzip.compress(CLEAN.encode())[:-9], "not a whole gzip"),
    (json.dumps(RECORDS)[:-9], "not valid JSON"),
    ('{"title": {"0": "mug"}, "category": {"0": "Mugs"}}', "no list of records"),
    ('{"title": "a", "category": "b"}\n{"title": ', "line 2: not a whole JSON record"),
    ("{'title': 'a', 'category': 'b'}\n{'title': len('a')}", "line 2"),
    (SAVED["xlsx"][:-50], "not a whole xlsx"),
    (xlsx(May=ROWS, June=ROWS), "'May', 'June'.*--sheet"),
    (SAVED["Parquet"][:-50], "cannot be read as Parquet"),
    (b"\xd0\xcf\x11\xe0" + bytes(99), "save it as xlsx"),
    (f"title,category\n{'a' * MAX_CELL_CHARACTERS},b\n", "line 2: over the limit"),
    (
        parquet([{"title": "a" * (MAX_CELL_CHARACTERS + 1), "category": "b"}]),
        "row 1: a cell is over the limit",
    ),
    (f"title,category\na,{'b' * (MAX_LABEL_CHARACTERS + 1)}\n", "row 1: the label is over the limit"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_limits_refuse_before_the_end_of_the_file(tmp_path, monkeypatch):
    content = (
        "title,category\n" + "".join(f"a,{number}\n" for number in range(MAX_CATEGORIES + 3000)) + '"broken'
    )
    with pytest.raises(UserError, match="more categories than the limit"):
        read(tmp_path, content)
    monkeypatch.setattr(label_column, "MAX_ROWS", 2000)
    with pytest.raises(UserError, match="more rows than the limit of 2,000"):
        read(tmp_path, content)


cells = st.text(st.characters(codec="utf-8"), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"])
)
def test_any_title_survives(tmp_path, titles, separator, encoding):
    with (tmp_path / "items.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("title", "category"), *((title, "a") for title in titles)]
        )
    assert read_catalogue(tmp_path / "items.csv").titles == titles


AS_SAVED = Path(__file__).parents[4] / "shared" / "data" / "as_saved"


@pytest.mark.skipif(not AS_SAVED.is_dir(), reason=f"needs real shop exports in {AS_SAVED}")
@pytest.mark.parametrize(
    ("name", "encoding", "rows", "title", "label"),
    [
        ("woocommerce_sample_products.csv", None, 15, "T-Shirt", "Clothing > Tshirts"),
        ("shopify_products_export_1.csv", None, 14, 'Nordstjerna, 26"', "Cycling > Bicycles"),
        ("mcauley2014_musical_instruments_top100.json", None, 79, "First Act MMS40", "> Sheet Music Stands"),
        ("mcauley2023_meta_Gift_Cards.jsonl", None, 137, "Carter's", "> Clothing, Shoes & Accessories"),
        ("fasttext_ecommerce.test", None, 210, "Buy  4D  Lenovo", "Computers"),
        ("semicolon_mixed_encoding_meus-produtos.csv", "latin-1", 228, "Alión Ribera", "tinto"),
    ],
)
def test_real_exports(name, encoding, rows, title, label):
    catalogue = read_catalogue(AS_SAVED / name, options=FileOptions(encoding))
    assert len(catalogue) == rows > len(category_names(catalogue.labels))
    pairs = zip(catalogue.titles, catalogue.labels, strict=True)
    assert any(text.startswith(title) and path.endswith(label) for text, path in pairs)
