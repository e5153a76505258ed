"""Turns a `TrainResult` into the files of a run."""

import json
from pathlib import Path

from pgmwn_fast.data.io.writing import write_table
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.review_view import review_view
from pgmwn_fast.pipeline.reviewing import ReviewQueue, Table, audit_table, suggestions_table
from pgmwn_fast.report.findings import Findings
from pgmwn_fast.report.page import write_page


def write_result(folder: Path, result: TrainResult) -> None:
    result.predictor.model.save(folder)
    queue, findings = ReviewQueue(result), findings_of(result)
    write_table(folder / "label_audit.csv", *audit_table(result, result.audit.most_suspect_first()))
    write_table(folder / "review_queue.csv", *queue.table())
    write_table(folder / "unlabelled.csv", *suggestions_table(result))
    write_table(folder / "label_groups.csv", *groups_table(findings))
    write_page(folder / "report.html", findings, result.metrics, review_view(result, queue, findings))
    (folder / "metrics.json").write_text(json.dumps(result.metrics, indent=2) + "\n", encoding="utf-8")


def write_report(path: Path, result: TrainResult) -> None:
    findings = findings_of(result)
    write_page(path, findings, result.metrics, review_view(result, ReviewQueue(result), findings))


def findings_of(result: TrainResult) -> Findings:
    data, rows, categories = result.splits.data, result.splits.learned_rows, result.predictor.card.categories
    return Findings(data.catalogue, data.targets, rows, categories, result.audit, result.test or result.valid)


def groups_table(findings: Findings) -> Table:
    header = ["rows", "category", "suggested_category", "telling_word", "example_1", "example_2", "example_3"]
    records = (
        (group["size"], group["category"], group["suggestion"], group["word"], *group["examples"])
        for group in findings.groups
    )
    return Table(header, records)
