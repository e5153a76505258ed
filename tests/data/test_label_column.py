"""Rules that look at a whole label column: lists, paths with a tail, placeholders, and the last check."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import category_names, read_catalogue
from pgmwn_fast.data.reading import Reading
from tests.data.files import LABELS, PRODUCTS, TITLES, read_rows


def labels_read(folder, cells, titles=TITLES, **reading):
    return read_rows(folder, [("title", "category"), *zip(titles, cells, strict=True)], **reading).labels


@given(st.sampled_from([",", ", ", ";", "; ", "|"]), st.sampled_from([" > ", "/"]), st.integers(0, 999))
def test_a_list_of_paths_gives_its_deepest(tmp_path, mark, step, seed):
    generator, paths = random.Random(seed), [f"Home{step}Rooms{step}{label}" for label in LABELS]
    others = ["Offers", "Gifts", f"Home{step}New"]
    lists = [[path, *generator.sample(others, generator.randrange(3))] for path in paths]
    cells = [
        mark.join(generator.sample(items, len(items))) + mark * (generator.random() < 0.1) for items in lists
    ]
    assert labels_read(tmp_path, cells) == paths


@pytest.mark.parametrize(
    "names",
    [
        ["Bed, Bath & Beyond", "Pots, Pans", "Lamps"],
        ["Home > Cups, Mugs & Saucers", "Home > Pots, Pans", "Toys, Games > Lamps"],
        ["Tea | Coffee", "Pans", "Lamps"],
        ["Tea &amp; Coffee", "Pots &amp; Pans", "Lamps"],
    ],
)
def test_a_mark_within_names_splits_nothing(tmp_path, names):
    cells = names * (len(TITLES) // 3)
    assert labels_read(tmp_path, cells) == cells


def test_a_backslash_keeps_a_slash_within_a_level(tmp_path):
    cells = ["Root/Cups\\/Mugs/Tall", "Root/Cups\\/Glasses/Tall", "Root/Pans/Tall"] * (len(TITLES) // 3)
    assert len(set(labels_read(tmp_path, cells, category_depth=2))) == 3


@pytest.mark.parametrize(
    "cell",
    [
        "Home > {label} > {title}",
        '["Home", "{label}", "This {title} is made to last for years."]',
        '["Home", "{label}", "<span>{title}</span>", "Imported"]',
    ],
)
def test_what_follows_the_category_in_a_path_is_dropped(tmp_path, cell):
    cells = [cell.format(title=title, label=label) for title, label in PRODUCTS]
    assert labels_read(tmp_path, cells) == [f"Home > {label}" for label in LABELS]


@pytest.mark.parametrize("gap", ["missing", "-", "N/A", "(blank)"])
def test_a_placeholder_is_no_label(tmp_path, gap):
    assert labels_read(tmp_path, [gap, gap, *LABELS[2:]]) == LABELS[2:]


@pytest.mark.parametrize(
    ("spellings", "categories"),
    [
        (["Işık", "IŞIK", "ışık"], 1),
        (["İçecek", "içecek", "İÇECEK"], 1),
        (["Καφές", "ΚΑΦΕΣ"], 1),
        (["kır", "kir"], 2),
        (["año", "ano"], 2),
    ],
)
def test_only_spellings_that_differ_in_case_are_merged(spellings, categories):
    assert len(category_names(spellings)) == categories


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("${number}.50", "prices.*--label-column"),
        ("We ship this {label} item within {number} days.", "sentences.*--label-column"),
        ("Shelf {number}", "a category of its own.*--label-column"),
        ("Home > {label} > Shelf {number}", "a category of its own.*--category-depth"),
    ],
)
def test_labels_that_cannot_be_categories_are_refused_with_three_examples(tmp_path, cell, message):
    cells = [cell.format(label=label, number=number) for number, label in enumerate(LABELS)]
    with pytest.raises(ValueError, match=message) as refusal:
        labels_read(tmp_path, cells)
    assert sum(repr(cell) in str(refusal.value) for cell in cells) == 3


def test_a_long_tail_is_no_fault(tmp_path):
    cells = [f"Shelf {number if number < 400 else number % 40}" for number in range(700)]
    assert labels_read(tmp_path, cells, [f"thing {number}" for number in range(700)]) == cells


FLIPKART = Path(__file__).parents[3] / "shared/data/flipkart/data.csv"


@pytest.mark.skipif(not FLIPKART.exists(), reason=f"needs {FLIPKART}")
def test_a_real_long_tail_is_read():
    labels = read_catalogue(FLIPKART, Reading(category_depth=4)).labels
    assert len(labels) > len(set(labels)) > 200
