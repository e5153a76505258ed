"""Turns a `TrainResult` into the files of a run."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pgmwn_fast.data.catalogue import Catalogue
from pgmwn_fast.data.columns import REVIEWED_NAMES
from pgmwn_fast.data.io.writing import write_table
from pgmwn_fast.data.labels import PLACEHOLDERS
from pgmwn_fast.inference.acceptance import CONFIDENCE_DIGITS
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.reviewing import review_queue
from pgmwn_fast.report.findings import Findings
from pgmwn_fast.report.page import write_page


def write_result(folder: Path, result: TrainResult) -> None:
    result.predictor.model.save(folder)
    _write_audit(folder / "label_audit.csv", result, result.audit.most_suspect_first())
    _write_audit(folder / "review_queue.csv", result, review_queue(result))
    _write_suggestions(folder / "unlabelled.csv", result)
    findings = findings_of(result)
    _write_groups(folder / "label_groups.csv", findings)
    write_page(folder / "report.html", findings, result.metrics)
    (folder / "metrics.json").write_text(json.dumps(result.metrics, indent=2) + "\n", encoding="utf-8")


def write_report(path: Path, result: TrainResult) -> None:
    write_page(path, findings_of(result), result.metrics)


def findings_of(result: TrainResult) -> Findings:
    data, rows, categories = result.splits.data, result.splits.learned_rows, result.predictor.card.categories
    return Findings(data.catalogue, data.targets, rows, categories, result.audit, result.test or result.valid)


def _write_groups(path: Path, findings: Findings) -> None:
    header = ["rows", "category", "suggested_category", "telling_word", "example_1", "example_2", "example_3"]
    records = (
        [group["size"], group["category"], group["suggestion"], group["word"], *group["examples"]]
        for group in findings.groups
    )
    write_table(path, header, records)


def _write_audit(path: Path, result: TrainResult, order: np.ndarray) -> None:
    """Writes the labelled rows that `order` lists."""
    data, audit, categories = result.splits.data.catalogue, result.audit, result.predictor.card.categories
    columns: dict[str, Iterable[Any]] = {
        "category": (data.labels[row] for row in order),
        "weight": (round(float(weight), 4) for weight in audit.weights[order]),
        "suspicion": (round(float(suspicion), 6) for suspicion in audit.suspicions[order]),
        "suggested_category": (categories[index] for index in audit.suggestions[order]),
    }
    _write_for_review(path, data, order, columns)


def _write_suggestions(path: Path, result: TrainResult) -> None:
    """Writes the rows with no label, most confident first."""
    data, categories = result.splits.data.catalogue, result.predictor.card.categories
    chosen, confidences = result.suggestions
    order = np.argsort(-confidences, kind="stable")
    columns: dict[str, Iterable[Any]] = {
        "suggested_category": (categories[index] for index in chosen[order]),
        "confidence": (round(float(confidence), CONFIDENCE_DIGITS) for confidence in confidences[order]),
    }
    _write_for_review(path, data.unlabelled or data.select([]), order, columns)


def _write_for_review(
    path: Path, data: Catalogue, order: np.ndarray, added: dict[str, Iterable[Any]]
) -> None:
    """Writes the rows in `order`, with the `added` columns and a last one for the reviewer."""

    def earlier_review(row: int) -> str | None:  # filled in, so that the newest files hold all reviews
        if data.reviewed and data.reviewed[row]:
            return data.labels[row] or PLACEHOLDERS[0]
        return None

    own: dict[str, Any] = {"row": data.row_numbers, data.id_column or "id": data.ids, "query": data.queries}
    own = {name: cells for name, cells in own.items() if cells is not None} | {"title": data.titles}
    sorted_own = [map(cells.__getitem__, order) for cells in own.values()]
    records = zip(*sorted_own, *added.values(), map(earlier_review, order), strict=True)
    write_table(path, [*own, *added, REVIEWED_NAMES[0]], records)
