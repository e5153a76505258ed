"""The report's review view, in a real browser."""

import csv
import shlex

import pytest

from pgmwn_fast import train
from pgmwn_fast.cli.main import main
from pgmwn_fast.data.demo import demo_catalogue
from tests.report.test_report import MARKUP, open_page
from tests.runs import run, write_csv

FORMULA = '=HYPERLINK("x") it\'s Crème'


@pytest.fixture(scope="module")
def shop(tmp_path_factory, encoder):
    """A run with no id column, markup in every title, a category that is a formula and an earlier review."""
    folder, demo = tmp_path_factory.mktemp("shop"), demo_catalogue(300)
    rows = [
        (f"={number} {title} {MARKUP}", FORMULA if label == "Mugs" else label)
        for number, (title, label) in enumerate(zip(demo.titles, demo.labels, strict=True))
    ]
    data = write_csv(folder / "shop.csv", [("title", "category"), *rows])
    earlier = write_csv(
        folder / "earlier.csv", [("row", "reviewed_category"), (1, "Uncategorized"), (2, "Cables")]
    )
    options = "--data", data, "--encoder", encoder, "--max-steps", 4, "--corrections", earlier
    assert run(train, *options, "--out", folder / "run") == 0
    return folder / "run"


def part(page, name):
    return page.locator(f'[data-part="{name}"]')


def downloaded(page, path):
    with page.expect_download() as download:
        part(page, "download").press("Enter")
    download.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_review_by_keys_reload_download_and_train(browser, shop, monkeypatch):
    page, faults = open_page(browser, shop / "report.html")
    with (shop / "review_queue.csv").open(encoding="utf-8-sig", newline="") as file:
        queue = list(csv.DictReader(file))
    for key in ("Tab", "Enter", "c"):  # the first link leads to the view
        page.keyboard.press(key)
    assert f"'{part(page, 'title').inner_text()}" == queue[1]["title"]
    assert part(page, "similar").locator("li").count() == 3
    suggested = part(page, "choices").locator("span").nth(1).inner_text()
    for key in ("1", "x", "u", "ArrowRight", "/", *"creme", "Enter", "x"):
        page.keyboard.press(key)
    page.reload()
    assert part(page, "count").inner_text() == "4 reviewed"
    assert part(page, "place").inner_text().startswith("Row 3 of")  # the one that was skipped

    lines = downloaded(page, shop / "reviews.csv")
    assert not any(cell.startswith("=") for line in lines for cell in line.values())
    assert page.locator("img").count() == 0 and not faults
    monkeypatch.chdir(shop)
    assert main(shlex.split(page.locator("#review code").inner_text())[1:]) == 0
    with (shop / "next/review_queue.csv").open(encoding="utf-8-sig", newline="") as file:
        applied = {line["row"]: line["reviewed_category"].removeprefix("'") for line in csv.DictReader(file)}
    assert {row: category for row, category in applied.items() if category} == {
        "1": "Uncategorized",
        "2": "Cables",
        queue[0]["row"]: queue[0]["category"].removeprefix("'"),
        queue[1]["row"]: suggested,
        queue[3]["row"]: FORMULA,
        queue[4]["row"]: "Uncategorized",
    }


def test_a_group_is_accepted_without_one_row_and_undone_at_once(browser, shop, tmp_path):
    page, faults = open_page(browser, shop / "report.html")
    boxes = part(page, "members").locator("input")
    boxes.first.press("Space")
    part(page, "accept").press("Enter")
    lines = downloaded(page, tmp_path / "reviews.csv")[:-2]
    assert len(lines) == boxes.count() - 1 >= 4
    assert all(line["reviewed_category"] == line["suggested_category"] for line in lines)
    assert part(page, "members").locator(":checked").count() == 1
    part(page, "card").press("u")
    assert part(page, "count").inner_text() == "0 reviewed" and not faults


def test_progress_outlives_its_tab_and_stays_with_its_report(browser, shop, trained):
    context = browser.new_context(offline=True)

    def after_confirming(folder):
        page = context.new_page()
        page.goto((folder / "report.html").as_uri())
        part(page, "card").press("c")
        count = part(page, "count").inner_text()
        page.close()
        return count

    assert list(map(after_confirming, (shop, trained, shop))) == ["1 reviewed", "1 reviewed", "2 reviewed"]
