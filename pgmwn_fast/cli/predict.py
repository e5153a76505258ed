"""Copy a file of product titles or of query-product pairs, adding each row's prediction and its confidence."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.model_options import acceptance_limits, add_model_flags, open_predictor
from pgmwn_fast.data.io.outputs import output_file
from pgmwn_fast.errors import UserError


def _predict(arguments: argparse.Namespace) -> None:
    if arguments.top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {arguments.top_k}")
    with output_file(arguments.out, arguments.overwrite) as out:
        predictor, gains = open_predictor(arguments)

        from pgmwn_fast.data.io.source import FileOptions
        from pgmwn_fast.pipeline.predicting import AnswerColumns, write_predictions

        reading = predictor.card.reading.for_other_file(arguments.text_column, None, arguments.query_column)
        options = FileOptions(arguments.encoding, arguments.sheet, arguments.products)
        limits = acceptance_limits(predictor, arguments, arguments.back_off)
        answers = AnswerColumns(predictor, arguments.top_k, gains, *limits)
        rows = write_predictions(answers, arguments.data, out, reading, options, arguments.exact)
    print(f"Wrote {rows} rows to {arguments.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    add_model_flags(parser)
    out_help = "the file to write: CSV, or by its ending .tsv, .xlsx, .json, .jsonl or .parquet"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=out_help)
    exact_help = "CSV for a program, not a spreadsheet: no apostrophe before formulas, no byte-order mark"
    parser.add_argument("--exact", action="store_true", help=exact_help)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace --out, unless this command reads it"
    )
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="categories per row (default: 1)")
    back_off_help = "with --min-precision, add accepted_category: the deepest path that is sure enough"
    parser.add_argument("--back-off", action="store_true", help=back_off_help)
    return run_command(parser, _predict, argv)
