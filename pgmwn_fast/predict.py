"""Copy a file of product titles, adding each row's predicted category and its confidence."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.errors import UserError
from pgmwn_fast.report.outputs import output_file


def _predict(arguments: argparse.Namespace) -> None:
    if arguments.top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {arguments.top_k}")
    with output_file(arguments.out, arguments.overwrite) as out:
        from pgmwn_fast.data.formats.source import FileOptions
        from pgmwn_fast.tasks.serving import open_model, write_predictions

        model = open_model(arguments.model, arguments.device, arguments.amp)
        reading = model.card.reading.for_other_file(arguments.text_column)
        options = FileOptions(arguments.encoding, arguments.sheet)
        rows = write_predictions(
            model, arguments.data, out, reading, options, arguments.top_k, arguments.exact
        )
    print(f"Wrote {rows} rows to {arguments.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    parser.add_model_and_data()
    out_help = "the file to write: CSV, or by its ending .tsv, .xlsx, .json, .jsonl or .parquet"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=out_help)
    exact_help = "CSV for a program, not a spreadsheet: no apostrophe before formulas, no byte-order mark"
    parser.add_argument("--exact", action="store_true", help=exact_help)
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="categories per row (default: 1)")
    parser.add_columns("as in training", with_label=False)
    parser.add_hardware()
    return run_command(parser, _predict, argv)


if __name__ == "__main__":
    sys.exit(main())
