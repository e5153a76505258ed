import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.inference.evaluation import Evaluation
from pgmwn_fast.inference.metrics import Predictions
from pgmwn_fast.methods.audit import Audit
from pgmwn_fast.report.findings import Findings
from pgmwn_fast.report.page import write_page
from tests.runs import read_csv

MARKUP = '</td></script><img src=x onerror="document.title=1"> {{ 7*7 }} &amp; Crème'


def titled(titles):
    return Catalogue(list(titles), list(titles), [], len(titles))


def made_up_findings(rows, categories, held_out, seed=0):
    generator = np.random.default_rng(seed)
    names = [f"{MARKUP} {index}" for index in range(categories)]
    targets = np.concatenate([np.arange(categories), generator.zipf(1.3, rows - categories) % categories])
    titles = [f"item {row} {MARKUP}" for row in range(rows)]
    data = Catalogue(titles, [names[i] for i in targets], list(range(1, rows + 1)), rows, titles, MARKUP)
    audit = Audit(generator.random(rows), generator.random(rows), generator.integers(categories, size=rows))
    true, predicted = (
        generator.integers(categories + 2, size=held_out),
        generator.integers(categories, size=held_out),
    )
    part = Evaluation(
        titled([MARKUP] * held_out), names, {}, Predictions(true, predicted, generator.random(held_out))
    )
    return Findings(data, targets, np.arange(rows), names, audit, part if held_out else None)


@pytest.fixture(scope="module")
def metrics(trained):
    return json.loads((trained / "metrics.json").read_text())


def open_page(browser, path):
    """The page, and what it did that it should not."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
    page.goto(path.as_uri())
    return page, faults


def test_the_page_works_offline_and_its_search_finds_the_audits_suspects(browser, trained):
    page, faults = open_page(browser, trained / "report.html")
    assert page.locator("svg").count() == 7
    audit = read_csv(trained / "label_audit.csv")
    suspects = [
        line
        for line in audit
        if float(line["suspicion"]) > 0.5 and line["category"] != line["suggested_category"]
    ]
    section = page.locator("#suspects")
    shown = section.locator("tbody tr:visible td:first-child")
    assert shown.all_inner_texts() == [line["row"] for line in suspects[:8]]
    section.get_by_role("button").click()
    assert shown.count() == min(108, len(suspects))

    last = suspects[-1]
    section.get_by_role("searchbox").fill(f"{last['sku'].upper()}  {last['title']}")
    assert shown.all_inner_texts() == [last["row"]]
    section.get_by_role("searchbox").fill("no such product")
    assert shown.count() == 0 and section.locator("output").inner_text() == "Nothing matches"
    assert not faults


def test_titles_and_categories_stay_text(browser, metrics, tmp_path):
    write_page(tmp_path / "report.html", made_up_findings(60, 5, 30), metrics)
    page, faults = open_page(browser, tmp_path / "report.html")
    assert page.locator("img").count() == 0 and page.title() == "Catalogue report" and not faults
    page.locator("#suspects input").fill("creme")
    assert MARKUP in page.locator("#suspects tbody tr:visible").first.inner_text()


@given(st.integers(2, 30), st.integers(0, 50), st.integers(0, 5), st.integers(0, 99))
def test_any_small_run_gives_an_escaped_page_of_real_numbers(
    tmp_path, metrics, categories, extra, held_out, seed
):
    write_page(
        tmp_path / "report.html", made_up_findings(categories + extra, categories, held_out, seed), metrics
    )
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and page.count("</script>") == 1
    assert not re.search(r"\b(nan|inf|None)\b|https?:", page)


def test_the_page_does_not_grow_with_the_rows(metrics, tmp_path):
    for rows in (15_000, 150_000):
        write_page(tmp_path / f"{rows}.html", made_up_findings(rows, 300, rows // 10), metrics)
    assert (tmp_path / "150000.html").stat().st_size < 1.05 * (tmp_path / "15000.html").stat().st_size
    assert "cover the first 5,000" in (tmp_path / "150000.html").read_text()


def test_confused_pairs_are_counted_without_unseen_labels():
    findings = made_up_findings(10, 3, 0)
    rows = Predictions(np.array([0, 1, 1, 1, 3, 3, 3]), np.array([1, 2, 2, 1, 0, 0, 0]), np.ones(7))
    pairs = replace(
        findings, categories="abc", held_out=Evaluation(titled("0123456"), "abc", {}, rows)
    ).confused_pairs()
    assert [tuple(pair.values()) for pair in pairs] == [("b", "c", 2, 3, "1"), ("a", "b", 1, 1, "0")]


def test_the_tree_opens_from_the_keyboard_and_counts_each_branch(browser, metrics, tmp_path):
    names, targets = (
        ["Home > Mugs", "Home > Pans > Small", "Home > Pans > Large", "Toys"],
        np.array([0, 1, 1, 2, 3]),
    )
    data = Catalogue(list("abcde"), [names[index] for index in targets], [1, 2, 3, 4, 5], 5)
    scored = Evaluation(data, names, {}, Predictions(targets, np.array([0, 2, 1, 2, 0]), np.ones(5)))
    findings = Findings(data, targets, np.arange(5), names, Audit(np.ones(5), np.zeros(5), targets), scored)
    write_page(tmp_path / "page.html", findings, metrics)
    page, faults = open_page(browser, tmp_path / "page.html")

    def shown():
        return [text.split() for text in page.locator("#tree .branch:visible").all_inner_texts()[1:]]

    assert shown() == [["Home", "4", "4", "89%"], ["Toys", "1", "1", "0%"]]
    page.locator("#tree summary").first.press("Enter")
    assert shown()[1:3] == [["Pans", "3", "3", "100%"], ["Mugs", "1", "1", "67%"]] and not faults
