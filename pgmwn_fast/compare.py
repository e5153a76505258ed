"""Train several methods with several seeds, and print their metrics beside a TF-IDF linear SVM's."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.data_options import add_data_options, read_inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.recipes import DEFAULT_METHOD
from pgmwn_fast.settings_file import add_settings_option, with_settings_file
from pgmwn_fast.training_options import METHOD_HELP, add_training_options, settings_from


def _compare(parser: Parser, argv: Sequence[str] | None, arguments: argparse.Namespace) -> None:
    arguments = with_settings_file(parser, arguments, argv)
    if arguments.seeds < 1:
        raise UserError(f"--seeds must be at least 1, not {arguments.seeds}")
    seeds = range(arguments.seeds)
    plan = {
        method: [settings_from(arguments, method, seed) for seed in seeds] for method in arguments.methods
    }
    inputs = read_inputs(arguments)

    from pgmwn_fast.report.comparison import comparison_table
    from pgmwn_fast.tasks.comparing import run_comparison

    print(comparison_table(run_comparison(inputs, plan, seeds, arguments.out)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("compare", __doc__)
    add_data_options(parser)
    add_training_options(parser)
    add = parser.add_argument
    add("--methods", nargs="+", default=["ce", DEFAULT_METHOD], metavar="NAME", help=f"each {METHOD_HELP}")
    add("--seeds", type=int, default=1, metavar="N", help="runs per method (default: %(default)s)")
    out_help = "keeps each run's metrics, so that no finished run is repeated (default: %(default)s)"
    add("--out", type=Path, default=Path("pgmwn-compare"), metavar="DIR", help=out_help)
    add_settings_option(parser)
    return run_command(parser, partial(_compare, parser, argv), argv)


if __name__ == "__main__":
    sys.exit(main())
