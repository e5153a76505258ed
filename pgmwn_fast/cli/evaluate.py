"""Score saved models on labelled titles or pairs, and print the metrics as JSON."""

import argparse
import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.model_options import add_model_flags, confidence_limit, evaluate_file, open_predictor
from pgmwn_fast.data.io.outputs import output_file
from pgmwn_fast.errors import UserError


def _evaluate(arguments: argparse.Namespace) -> None:
    from pgmwn_fast.data.io.writing import write_table
    from pgmwn_fast.inference.acceptance import acceptance
    from pgmwn_fast.inference.evaluation import Evaluation, category_scores, side_by_side

    def evaluated(arguments: argparse.Namespace) -> Evaluation:
        predictor, gains = open_predictor(arguments)
        limit = confidence_limit(predictor, arguments)
        result = evaluate_file(predictor, arguments, arguments.data, "test", gains)
        if limit is not None:
            result.metrics["acceptance"] = acceptance(limit, arguments.min_precision, result.predictions)
        return result

    staging = output_file(arguments.out, arguments.overwrite) if arguments.out else nullcontext()
    with staging as out:
        first, second = evaluated(arguments), None
        if arguments.against:
            other = {"model": [arguments.against], "weights": None, "locales": None}
            second = evaluated(argparse.Namespace(**vars(arguments) | other))
            if bool(first.data.queries) != bool(second.data.queries):
                raise UserError("--against was trained for another --task than --model")
        if out:
            write_table(out, *category_scores(first, second))
    print(json.dumps(first.metrics if second is None else side_by_side(first, second), indent=2))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    add_model_flags(parser)
    parser.add_argument("--against", type=Path, metavar="DIR", help="another model, to set beside --model")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a table of scores per category")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    return run_command(parser, _evaluate, argv)
