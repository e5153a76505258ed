import json
import logging
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import catalogue_of, category_indices, category_names, read_catalogue
from pgmwn_fast.data.descriptions import check_descriptions, read_descriptions
from pgmwn_fast.data.labels import category_texts
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.errors import UserError


def labels_of(cells, **fields):
    return catalogue_of(["title"] * len(cells), cells, Reading(**fields)).labels


def test_spellings_of_a_label_are_one_category():
    names = category_names(["café", "Cafe\u0301", "café", "Tea & Co > Pots", "Garden > Pots"])
    assert names == ["café", "Garden > Pots", "Tea & Co > Pots"]
    labels = ["CAFÉ", "tea &amp; co>pots", "new", "New", "Pots"]
    assert category_indices(labels, names).tolist() == [0, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ("Home > Bed, Bath & Beyond > Towels", "Home > Bed, Bath & Beyond > Towels"),
        ("Creams, Gels & Lotions", "Creams, Gels & Lotions"),
        ("Home > Mugs, Home > Mugs > Tall, Music", "Home > Mugs > Tall"),
        ("Sale, Home > Mugs", "Home > Mugs"),
        ("Home > Mugs, Arts, Crafts > Paint > Oil", "Arts, Crafts > Paint > Oil"),
        ("Home > Mugs|Gifts > For Her > Small", "Gifts > For Her > Small"),
        ("Home > Salt &amp; Music", "Home > Salt &amp; Music"),
        ("Home > Hats\\, Music", "Home > Hats, Music"),
        (["Home", "Hats, Music"], "Home > Hats, Music"),
        ([["Music"], ["Home", "Mugs"], ["Home", "Pots"]], "Home > Mugs"),
        ("[['Music'], ['Home', \"Chef's\"]]", "Home > Chef's"),
        ('["Home >> Mugs"]', "Home >> Mugs"),
        ([["Uncategorized", "Other"], ["Music"]], "Music"),
        ("[New] Mugs", "[New] Mugs"),
        ("'+Size", "+Size"),
    ],
)
def test_a_row_takes_its_deepest_path_and_a_comma_can_be_part_of_a_name(cell, label):
    assert labels_of([cell, "Home > Mugs", "Music", "Arts, Crafts > Glue"])[0] == label


def test_a_flat_label_is_split_only_in_a_woocommerce_export(tmp_path):
    assert labels_of(["Hats, Gloves", "Hats", "Gloves"])[0] == "Hats, Gloves"
    (tmp_path / "woo.csv").write_text(
        'Name,Categories,Is featured?\na,"Hats, Sale",0\nb,"Uncategorized, Pots\\, Pans",0'
    )
    assert read_catalogue(tmp_path / "woo.csv").labels == ["Hats", "Pots, Pans"]


def test_the_training_categories_tell_how_to_split_another_file():
    cell = "Sale > Mugs, Home > Mugs > Tall"
    assert catalogue_of(["a"], [cell], known=["Home > Pots"]).labels == ["Home > Mugs > Tall"]


@pytest.mark.parametrize(("joint", "separator"), [(" > ", None), ("/", None), (" | ", None), (".", ".")])
@given(st.lists(st.lists(st.text("abc", min_size=1), min_size=2, max_size=5), min_size=1), st.integers(1, 5))
def test_depth_cuts_paths(joint, separator, paths, depth):
    labels = labels_of(
        [joint.join(path) for path in paths], category_depth=depth, category_separator=separator
    )
    assert labels == [joint.join(path[:depth]) for path in paths]


def test_a_slash_in_a_few_names_is_no_separator(caplog):
    assert labels_of(["TV/Audio", "Mugs", "Pots"], category_depth=1)[0] == "TV/Audio"
    assert "--category-separator" in caplog.text


def test_rows_left_out_and_rows_with_several_paths_are_counted(caplog):
    caplog.set_level(logging.INFO)
    labels = ["NA", "null", " ", "uncategorized", "Misc > Old", "Mugs", [["A"], ["A", "B"]], []]
    catalogue = catalogue_of([*"abcde", "", *"fg"], labels, Reading(ignored_labels=["MISC"]))
    assert (catalogue.labels, catalogue.row_numbers, catalogue.rows_read) == (
        ["NA", "null", "A > B"],
        [1, 2, 7],
        8,
    )
    assert "1 with no text, 2 with no label, 2 with a placeholder" in caplog.text
    assert "1 rows have several categories" in caplog.text


def test_the_encoder_reads_the_leaf_first_and_tells_paths_apart():
    names = [
        "A > B > C > Leaf",
        "Men > Wear > Tops > Tees",
        "Women > Wear > Tops > Tees",
        "phone_cases",
        "007",
    ]
    catalogue = catalogue_of(names, names, Reading(descriptions={"007": "Home > Mugs"}))
    texts = ["Leaf, C, B", "Tees, Tops, Wear, Men", "Tees, Tops, Wear, Women", "phone cases", "Mugs, Home"]
    assert category_texts(names, catalogue.reading) == texts
    saved = json.dumps(asdict(catalogue.reading))
    assert json.dumps(asdict(Reading(**json.loads(saved)))) == saved


@pytest.mark.parametrize(
    "content",
    [
        "parent;Description;Code\n;Mugs;007\n;Pots;A1\n",
        "category,name\n007,Mugs\nA1,Pots\n",
        "id,category\n007,Mugs\nA1,Pots\n",
        "007\tMugs\nA1\tPots\n",
        '{"007": "Mugs", "A1": "Pots"}',
    ],
)
def test_descriptions(tmp_path, content, caplog):
    (tmp_path / "codes").write_text(content)
    descriptions = read_descriptions(tmp_path / "codes")
    assert descriptions == {"007": "Mugs", "a1": "Pots"}
    check_descriptions(descriptions, ["A1", "B2"])
    assert "1 categories, such as 'B2'" in caplog.text
    with pytest.raises(UserError, match="none of the labels"):
        check_descriptions(descriptions, ["7"])


def test_lists_must_be_equally_long():
    with pytest.raises(UserError, match="2 titles and 1 labels"):
        catalogue_of(["a", "b"], ["c"])
