"""The table that `compare` prints."""

from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

_COLUMNS = {
    "micro accuracy": "micro_accuracy",
    "macro accuracy": "macro_accuracy",
    "weighted F1": "weighted_f1",
    "macro-F1": "macro_f1",
}


def _percent(values: Sequence[float]) -> str:
    return f"{100 * mean(values):.1f}" + (f" +- {100 * stdev(values):.1f}" if len(values) > 1 else "")


def comparison_table(results: Mapping[str, Sequence[dict[str, Any]]]) -> str:
    """Markdown: each method's test metrics as mean and standard deviation over its runs, and a run's time."""
    rows = [["method", *_COLUMNS, "seconds"]]
    for method, runs in results.items():
        scores = [_percent([run["test"][metric] for run in runs]) for metric in _COLUMNS.values()]
        rows.append([method, *scores, f"{mean(run['seconds'] for run in runs):.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
