"""Every format gives the rows that were written, and no row is swallowed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.io.table import open_table
from pgmwn_fast.errors import UserError
from tests.data.files import LABELS, PRODUCTS, TITLES, WORKBOOKS, WRITERS, as_csv, zipped

HEADER = ("title", "category")
awkward = st.text(st.sampled_from([*"\"',;|\\<>&= \u2028éЖ杯", "a", "1"]), max_size=8)


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=12)
@given(st.lists(st.tuples(awkward, st.sampled_from(["Mugs", "Home > Çay", "007"])), min_size=1, max_size=5))
def test_a_catalogue_comes_back_from_each_format(tmp_path_factory, kind, rows):
    rows = [(f"{text} mug {text}".strip(), label) for text, label in rows]
    path = tmp_path_factory.mktemp("formats") / f"items.{kind}"
    WRITERS[kind](path, [HEADER, *rows])
    catalogue = read_catalogue(path)
    assert list(zip(catalogue.titles, catalogue.labels, strict=True)) == rows


@pytest.mark.parametrize("kind", WORKBOOKS)
def test_a_merged_cell_labels_all_its_rows_and_no_others(tmp_path, kind):
    rows = [HEADER, ("tall mug", "Mugs"), ("low mug", ""), ("spoon", ""), ("wok", "Pans")]
    WORKBOOKS[kind](tmp_path / "items", rows, merges=[(1, 1, 2)])
    catalogue = read_catalogue(tmp_path / "items")
    assert (catalogue.labels, catalogue.unlabelled.titles) == (["Mugs", "Mugs", "Pans"], ["spoon"])


def test_a_zip_of_several_tables_needs_a_choice(tmp_path):
    path = tmp_path / "items.zip"
    path.write_bytes(
        zipped({"a.csv": as_csv([HEADER, ("wok", "Pans")]), "b.csv": as_csv([HEADER, *PRODUCTS])})
    )
    with pytest.raises(UserError, match=r"2 tables.*a\.csv.*--sheet"):
        read_catalogue(path)
    catalogue = read_catalogue(path, options=FileOptions(sheet="b.csv"))
    assert (catalogue.titles, catalogue.labels) == (TITLES, LABELS)


def test_xml_entities_are_never_expanded(tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    (tmp_path / "feed.xml").write_text(
        f'<?xml version="1.0"?><!DOCTYPE rss [<!ENTITY e SYSTEM "{(tmp_path / "secret.txt").as_uri()}">]>'
        "<rss><item><title>&e;</title><category>Mugs</category></item></rss>"
    )
    with pytest.raises(UserError, match="entities"):
        read_catalogue(tmp_path / "feed.xml")


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ('title\tkind\n"Top chef apron\ta\nwok\tb\nruler 12"\tc\n', ['"Top chef apron', "wok", 'ruler 12"']),
        ('title\n"Top chef apron\nwok\nruler 12"\n', ['"Top chef apron', "wok", 'ruler 12"']),
        ('title|kind\n"Oslo" chair|a\nwok|b\n', ['"Oslo" chair', "wok"]),
        ('title,kind\n"ruler, 12\\" long",a\nwok,b\n', ['ruler, 12" long', "wok"]),
        ('title,kind\n"two\nlines",a\nwok,b\n', ["two\nlines", "wok"]),
        ("title,kind\nwok,product\nstickers,labels\nmug,item\n", ["wok", "stickers", "mug"]),
        ('{"title": "a\u2028b"}\n{"title": "wok"}\n', ["a\u2028b", "wok"]),
        (json.dumps({"brands": [{"name": "Acme"}], "products": [{"name": "wok"}]}), ["wok"]),
    ],
)
def test_no_row_is_swallowed(tmp_path, content, titles):
    (tmp_path / "items").write_bytes(content.encode())
    assert [title for (title,) in open_table(tmp_path / "items").records([0])] == titles


def test_exports_that_were_joined_have_one_header(tmp_path):
    (tmp_path / "items.csv").write_bytes(
        b"".join(as_csv([HEADER, row]).encode("utf-8-sig") for row in PRODUCTS[:4])
    )
    assert read_catalogue(tmp_path / "items.csv").titles == TITLES[:4]


def test_lists_that_could_each_be_the_products_need_a_choice(tmp_path):
    path = tmp_path / "items.json"
    path.write_text(json.dumps({name: [{"title": name, "category": "a"}] for name in ("sold", "stocked")}))
    with pytest.raises(UserError, match=r"'sold', 'stocked'.*--sheet"):
        read_catalogue(path)
    assert read_catalogue(path, options=FileOptions(sheet="stocked")).titles == ["stocked"]
