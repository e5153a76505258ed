"""Copy a model with more categories, from their names and a few titles. Nothing is trained."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.flags import add_flags
from pgmwn_fast.cli.model_options import add_copy_flags, model_copy
from pgmwn_fast.config import FORMATS
from pgmwn_fast.errors import UserError


def _add(arguments: argparse.Namespace) -> None:
    if not (arguments.name or arguments.data):
        raise UserError("give the new categories by --name, or with their titles as --data")
    with model_copy(arguments) as staging:
        from pgmwn_fast.data.descriptions import read_descriptions
        from pgmwn_fast.data.io.source import FileOptions
        from pgmwn_fast.data.new_categories import read_new_categories
        from pgmwn_fast.estimator.categorizer import Categorizer

        model = Categorizer.load(arguments.model)
        new: list[tuple[str, Sequence[str]]] = [(name, ()) for name in arguments.name or ()]
        if arguments.data:
            reading = model.card_.reading.for_other_file(arguments.text_column, arguments.label_column)
            options = FileOptions(arguments.encoding, arguments.sheet)
            new += read_new_categories(arguments.data, reading, options, model.card_.categories).items()
        descriptions = read_descriptions(arguments.categories) if arguments.categories else None
        model.add_categories(new, descriptions).save(staging)
    print(
        f"The model in {arguments.out} has {len(model.card_.categories)} categories, {len(new)} of them new."
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("add-categories", __doc__)
    add_copy_flags(parser)
    add = parser.add_argument
    add("--name", nargs="+", action="extend", metavar="CATEGORY", help="new categories that have no titles")
    add("--data", type=Path, metavar="FILE", help=f"titles, each with its new category: {FORMATS}")
    add_flags(parser, "categories", "text_column", "label_column", "encoding", "sheet")
    return run_command(parser, _add, argv)
