"""Copy a model without some of its categories. Their products go to the next best."""

import argparse
from collections.abc import Sequence

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.model_options import add_copy_flags, model_copy


def _remove(arguments: argparse.Namespace) -> None:
    with model_copy(arguments) as staging:
        from pgmwn_fast.estimator.categorizer import Categorizer

        model = Categorizer.load(arguments.model).remove_categories(arguments.name)
        model.save(staging)
    print(f"The model in {arguments.out} has {len(model.card_.categories)} categories.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("remove-categories", __doc__)
    add_copy_flags(parser)
    parser.add_argument("--name", nargs="+", action="extend", required=True, metavar="CATEGORY")
    return run_command(parser, _remove, argv)
