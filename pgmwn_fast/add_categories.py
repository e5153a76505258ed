"""Copy a model with more categories, from their names and a few titles. Nothing is trained."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pgmwn_fast.command_line import FORMATS, Parser, run_command
from pgmwn_fast.errors import UserError
from pgmwn_fast.model_options import add_copy_options, model_copy


def _add(arguments: argparse.Namespace) -> None:
    if not (arguments.name or arguments.data):
        raise UserError("give the new categories by --name, or with their titles as --data")
    with model_copy(arguments) as staging:
        from pgmwn_fast.categorizer import Categorizer
        from pgmwn_fast.data.descriptions import read_descriptions
        from pgmwn_fast.data.formats.source import FileOptions
        from pgmwn_fast.data.new_categories import read_new_categories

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
    add_copy_options(parser)
    add = parser.add_argument
    add("--name", nargs="+", action="extend", metavar="CATEGORY", help="new categories that have no titles")
    add("--data", type=Path, metavar="FILE", help=f"titles, each with its new category: {FORMATS}")
    add("--categories", type=Path, metavar="FILE", help="a code and a description for each that is a code")
    parser.add_columns("as in training", with_query=False)
    parser.add_file_options(with_products=False)
    return run_command(parser, _add, argv)


if __name__ == "__main__":
    sys.exit(main())
