"""Train several methods with several seeds, and print their metrics beside a TF-IDF linear SVM's."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.flags import FLAGGED, add_flags, config_from
from pgmwn_fast.cli.settings_file import add_settings_flag
from pgmwn_fast.config import DEFAULTS, OPTIONS
from pgmwn_fast.errors import UserError

_COLUMNS = {
    "micro accuracy": "micro_accuracy",
    "macro accuracy": "macro_accuracy",
    "weighted F1": "weighted_f1",
    "macro-F1": "macro_f1",
}


def _percent(values: Sequence[float]) -> str:
    spread = f" +- {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * mean(values):.1f}{spread}"


def _table(results: Mapping[str, Sequence[dict[str, Any]]]) -> str:
    """Lays out each method's test metrics, as mean and standard deviation, and its mean time, in Markdown."""
    rows = [["method", *_COLUMNS, "seconds"]]
    for method, runs in results.items():
        scores = [_percent([run["test"][metric] for run in runs]) for metric in _COLUMNS.values()]
        rows.append([method, *scores, f"{mean(run['seconds'] for run in runs):.0f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _compare(arguments: argparse.Namespace) -> None:
    if arguments.seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {arguments.seeds}")
    configs = [
        config_from(arguments, method=method, seed=seed)
        for method in dict.fromkeys(arguments.methods)
        for seed in range(arguments.seeds)
    ]
    from pgmwn_fast.pipeline.inputs import read_inputs

    inputs = read_inputs(configs[0])

    from pgmwn_fast.pipeline.comparing import run_comparison

    print(_table(run_comparison(inputs, configs, arguments.out)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("compare", __doc__)
    add_flags(parser, *(name for name in FLAGGED if OPTIONS[name].compare))
    add, methods_help = parser.add_argument, f"each {OPTIONS['method'].help}"
    add("--methods", nargs="+", default=["ce", DEFAULTS["method"]], metavar="NAME", help=methods_help)
    add("--seeds", type=int, default=1, metavar="N", help="runs per method (default: %(default)s)")
    out_help = "keeps each run's metrics, so that no finished run is repeated (default: %(default)s)"
    add("--out", type=Path, default=Path("pgmwn-compare"), metavar="DIR", help=out_help)
    add_settings_flag(parser)
    return run_command(parser, _compare, argv)
