"""Print what training would see in a file: its columns, rows and categories. No model is loaded."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.flags import add_flags, config_from
from pgmwn_fast.config import FORMATS

_SHOWN = 5


def _inspect(arguments: argparse.Namespace) -> None:
    import numpy as np

    from pgmwn_fast.data.labels import category_indices, category_names
    from pgmwn_fast.pipeline.inputs import read_inputs

    data = read_inputs(
        config_from(arguments)
    ).data  # it logs the columns, the rows left out and some examples
    names = category_names(data.labels)
    _, first_rows, sizes = np.unique(
        category_indices(data.labels, names), return_index=True, return_counts=True
    )
    print(f"\nRows: {len(data):,} used, {data.rows_read - len(data):,} left out.")
    print(f"Id column: {data.id_column or 'none'}.")
    print(f"Categories: {len(names):,}, of which {(sizes == 1).sum():,} have one row.")
    order = np.argsort(-sizes, kind="stable")
    for heading, indices in (("Largest", order[:_SHOWN]), ("Smallest", order[_SHOWN:][-_SHOWN:])):
        if len(indices):
            print(f"\n{heading} categories:")
        for index in indices:
            print(
                f"{sizes[index]:>9,}  {names[index][:150]!r}, such as {data.shown(int(first_rows[index]))[:70]!r}"
            )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("inspect", __doc__)
    parser.add_argument("data", type=Path, metavar="FILE", help=FORMATS)
    add_flags(parser, "task", "text_column", "query_column", "label_column", "encoding", "sheet", "products")
    add_flags(parser, "category_depth", "category_separator", "categories", "ignore_label")
    return run_command(parser, _inspect, argv, messages=sys.stdout)
