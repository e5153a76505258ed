"""Gathers what the report's review view shows and downloads. Its size does not grow with the rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pgmwn_fast.data.io.cells import cell_text, guarded
from pgmwn_fast.data.labels import PLACEHOLDERS
from pgmwn_fast.pipeline.digests import digest
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.reviewing import ReviewQueue, audit_table
from pgmwn_fast.report.findings import Findings
from pgmwn_fast.report.page import clipped

_SUGGESTIONS = 3
_GROUPS, _ROWS_PER_GROUP = 30, 100
# A longer title is left out of the download, and its row is found by its id or its number.
_LONGEST_TITLE = 1000


def review_view(result: TrainResult, queue: ReviewQueue, findings: Findings) -> dict[str, Any]:
    """Returns JSON values for `review.js`. Rows and categories are named by their indices."""
    data, categories = result.splits.data, list(result.predictor.card.categories)
    groups: list[dict[str, Any]] = [
        {
            "suggestion": group.suggestion,
            "size": len(group.rows),
            "rows": group.rows[:_ROWS_PER_GROUP].tolist(),
        }
        for group in findings.label_groups[:_GROUPS]
    ]
    in_groups = (group["rows"] for group in groups)
    reviewable, similar = np.unique(np.concatenate([queue.rows, *in_groups])), queue.similar_rows()
    shown = {*reviewable.tolist(), *(row for rows in similar.values() for row in rows)}
    header, records = audit_table(result, reviewable)
    title = header.index("title")

    def for_download(record: Sequence[Any]) -> list[str]:
        return _for_spreadsheet(
            None if column == title and len(cell) > _LONGEST_TITLE else cell
            for column, cell in enumerate(record)
        )

    def suggestions(row: int) -> list[int]:
        likeliest = dict.fromkeys([int(result.audit.suggestions[row]), *result.likeliest[row].tolist()])
        return [category for category in likeliest if category != data.targets[row]][:_SUGGESTIONS]

    view = {
        "categories": [*categories, PLACEHOLDERS[0]],
        "writtenCategories": _for_spreadsheet([*categories, PLACEHOLDERS[0]]),
        "products": {
            row: [clipped(data.catalogue.shown(row)), int(data.targets[row])] for row in sorted(shown)
        },
        "queue": [
            {"row": row, "suggestions": suggestions(row), "similar": similar.get(row, [])}
            for row in queue.rows.tolist()
        ],
        "groups": groups,
        "header": _for_spreadsheet(header),
        "records": dict(zip(reviewable.tolist(), map(for_download, records), strict=True)),
        "earlier": list(map(for_download, queue.earlier_reviews().records)),
    }
    return view | {"key": digest((view, result.metrics["epochs"]))}


def _for_spreadsheet(cells: Iterable[Any]) -> list[str]:
    return [guarded(cell_text(cell)) for cell in cells]
