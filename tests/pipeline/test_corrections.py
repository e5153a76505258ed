import csv
import json
import shutil

import openpyxl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast import train
from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.corrections import with_corrections
from pgmwn_fast.errors import UserError
from tests.runs import read_csv, run, write_csv
from tests.tiny import tiny_job

SHOP = [
    ("sku", "title", "category"),
    ("007", "Thé mug, 12 oz", "Home > Mugs"),
    ("7", "plain tee", "Wear > Tees"),
    ("4006381333931", "=1+1 tee", "Home > Mugs"),
    ("4006381333932", "ナイフ", "0412"),
    ("twice", "red cup", "Wear > Tees"),
    ("twice", "red top", "Home > Mugs"),
    ("", "no id", "Wear > Tees"),
    ("-x1", "new cup", "Uncategorized"),
]
HEADER = ("row", "sku", "title", "category", "suspicion", "reviewed_category")


def corrected(folder, lines, shop=SHOP, header=HEADER):
    data = read_catalogue(write_csv(folder / "shop.csv", shop))
    found = with_corrections(data, [write_csv(folder / "audit.csv", [header, *lines])]).every_row()
    return {
        number: label
        for number, label, is_reviewed in zip(found.row_numbers, found.labels, found.reviewed, strict=True)
        if is_reviewed
    }


@pytest.mark.parametrize(
    ("sku", "title", "reviewed", "expected"),
    [
        ("007", "an edited title", " wear>tees", {1: "Wear > Tees"}),
        ("7", "Thé mug, 12 oz", "Wear > Tees", {1: "Wear > Tees"}),  # a spreadsheet dropped the zeros
        ("7", "plain tee", "412", {2: "0412"}),
        ("4,00638E+12", "'=1+1 tee", "Wear > Tees", {3: "Wear > Tees"}),
        ("4.00638E+12", "???", "Uncategorized", {4: ""}),
        ("twice", "red cup", "Home > Mugs", {5: "Home > Mugs"}),
        ("", "no id", "Wear > Tees", {7: "Wear > Tees"}),
        ("'-x1", "new cup", "Home > Mugs", {8: "Home > Mugs"}),
    ],
)
def test_a_line_finds_its_row_after_a_spreadsheet(sku, title, reviewed, expected, tmp_path):
    assert (
        corrected(tmp_path, [(99, sku, title, "old", 0.9, reviewed), (1, "gone", "", "", 0, " ")]) == expected
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([(2, "8", "plain tee", "", 0, "0412")], "row 1: no row of --data has the id '8'"),
        ([(2, "7", "plain tee", "", 0, "Mugs")], "not a category of --data. Did you mean 'Home > Mugs'"),
        (
            [(2, "7", "", "", 0, "0412"), (2, "7", "", "", 0, "Home > Mugs")],
            "row 2 gives 'Home > Mugs' to a row that",
        ),
        ([(2, "7", "plain tee", "Home > Mugs", 0, "")], "no category filled in under 'reviewed_category'"),
    ],
)
def test_a_line_that_cannot_be_applied_is_named(lines, message, tmp_path):
    with pytest.raises(UserError, match=message):
        corrected(tmp_path, lines)


def test_a_list_of_ids_and_categories_is_enough(tmp_path):
    assert corrected(tmp_path, [("7", "0412")], header=("SKU", "Category")) == {2: "0412"}


@given(st.permutations(SHOP[1:]), st.booleans())
def test_the_order_of_the_data_does_not_matter(tmp_path, rows, has_ids):
    shop = [row[not has_ids :] for row in (SHOP[0], *rows)]
    found = corrected(tmp_path, [(6, "twice", "red top", "", 0, "0412")], shop)
    assert found == {rows.index(SHOP[6]) + 1: "0412"}


@pytest.mark.parametrize("name", ["reviewed.csv", "reviewed.xlsx"])
def test_the_loop_from_audit_to_training(name, trained, data, tmp_path):
    audit, (suggested,) = read_csv(trained / "label_audit.csv"), read_csv(trained / "unlabelled.csv")
    assert (suggested["row"], suggested["sku"]) == ("3", "no-label") and suggested["suggested_category"]
    reviews = {line["sku"]: line["suggested_category"] for line in audit[:20]} | {
        audit[20]["sku"]: audit[20]["category"]
    }
    lines = [list(audit[0]), *([*list(line.values())[:-1], reviews.get(line["sku"])] for line in audit[::-1])]
    if name.endswith("csv"):
        with (tmp_path / name).open("w", encoding="cp1252", newline="") as file:
            csv.writer(file, delimiter=";").writerows(lines)
    else:
        book = openpyxl.Workbook()
        list(map(book.active.append, lines))
        book.save(tmp_path / name)
    filled = write_csv(tmp_path / "filled.csv", [list(suggested), [*list(suggested.values())[:-1], "mugs"]])
    options = [
        "--data",
        data,
        "--init-from",
        trained,
        "--max-steps",
        3,
        "--corrections",
        tmp_path / name,
        filled,
    ]
    assert run(train, *options, "--out", tmp_path / "run") == 0

    again = [line for line in read_csv(tmp_path / "run/label_audit.csv") if line["reviewed_category"]]
    assert {line["sku"]: line["category"] for line in again} == reviews | {"no-label": "Mugs"}
    assert {(line["weight"], line["suspicion"]) for line in again} == {("1", "0")}
    assert json.loads((tmp_path / "run/metrics.json").read_text())["rows"]["skipped"] == 1
    assert (
        run(train, "--settings", tmp_path / "run/settings.toml", "--out", tmp_path / "run", "--resume") == 0
    )


def test_a_reviewed_file_is_never_replaced(trained, data, tmp_path, capsys):
    model = shutil.copytree(trained, tmp_path / "model")
    assert (
        run(train, "--data", data, "--corrections", model / "label_audit.csv", "--out", model, "--overwrite")
        == 1
    )
    assert "never replaced" in capsys.readouterr().err


def test_a_reviewed_row_trains_on_its_label_alone():
    job = tiny_job()
    job.objective.is_reviewed = torch.arange(48) % 2 == 0
    job.objective.history.visits += 1
    (batch, _) = job.batches(job.prepare(0, 1))
    result = job.reweighter.step(batch)
    is_reviewed = torch.from_numpy(job.batch_rows(0) % 2 == 0)
    assert (result.coefficients[is_reviewed] == torch.tensor([1.0, 0.0])).all()
    assert (result.coefficients[~is_reviewed, 1] > 0).all()


RUSSIAN = [
    ("title", "category"),
    ("Новый товар", "Свет"),
    ("Кружка белая", "Посуда"),
    ("Где оно?", "Свет"),
    ("Кто там?", "Игрушки"),
    ("Азбука", "Книги"),
    ("Кто там?", "Свет"),
    ("Чайник Bosch", "0412"),
]
NO_IDS = ("row", "title", "category", "suspicion", "reviewed_category")


@pytest.mark.parametrize(
    ("header", "line", "rows"),
    [
        (NO_IDS, (3, "Кто там?", "Игрушки", 0.5, "Книги"), [4]),  # a row was added on top
        (NO_IDS, (4, "Кто там?", "Свет", 0.5, "Книги"), [6]),  # its twin has its number now
        (NO_IDS, (1, "?????? Bosch", "", 0.5, "Книги"), [7]),
        (NO_IDS, (5, "??????", "", 0.5, "Книги"), [5]),
        (("title", "category"), ("Где оно?", "Книги"), [3]),
        (("row", "Название", "category"), (1, "Новыи\u0306  товар", "Книги"), [1]),
        (("row", "Название", "category"), (1, "Кружка белая", "Книги"), [2]),
    ],
)
def test_a_title_in_any_script_matches_only_itself(header, line, rows, tmp_path):
    assert corrected(tmp_path, [line], RUSSIAN, header) == dict.fromkeys(rows, "Книги")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ((3, "Что это?", "Свет", 0.5, "Книги"), "no row of --data has the title 'Что это"),
        ((3, "??? ????", "", 0.5, "Книги"), "too little is left"),
        ((4, "??????", "", 0.5, "Книги"), "too little is left"),
        ((3, "", "Игрушки", 0.5, "Книги"), "the number '3' and the label 'Игрушки'"),
    ],
)
def test_a_review_never_lands_on_a_row_that_only_looks_like_its_own(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        corrected(tmp_path, [line], RUSSIAN, NO_IDS)


def test_ids_that_were_given_anew_are_noticed(tmp_path):
    with pytest.raises(UserError, match="are those of different rows"):
        corrected(tmp_path, [(1, "7", "no id", "", 0, "0412")])
