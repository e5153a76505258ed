"""The options that name the labelled files and say how to read them."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.command_line import FORMATS, Parser
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.recipes import TASKS

if TYPE_CHECKING:
    from pgmwn_fast.data.splitting import Inputs

logger = logging.getLogger(__name__)


def add_data_options(parser: Parser) -> None:
    add = parser.add_argument
    task_help = "a category for each title, or a label for each query-product pair (default: %(default)s)"
    add("--task", choices=TASKS, default=TASKS[0], help=task_help)
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help=f"labelled titles: {FORMATS} (default: a synthetic catalogue)",
    )
    add("--valid", type=Path, metavar="FILE", help="rows to pick the best epoch (default: a tenth of --data)")
    add("--test", type=Path, metavar="FILE", help="rows to report on (without --valid: another tenth)")
    add("--meta-data", type=Path, metavar="FILE", help="trusted rows for the meta batches")
    parser.add_columns("found by name")
    parser.add_file_options()
    add("--group-column", metavar="NAME", help="rows with one value in it stay on one side of the split")
    add("--category-depth", type=int, metavar="N", help="cut category paths to N levels")
    add(
        "--category-separator",
        metavar="TEXT",
        help="between the levels of a path (default: > or as the labels show)",
    )
    add(
        "--categories",
        type=Path,
        metavar="FILE",
        help="a code and a description for each label that is a code",
    )
    ignore_help = "labels that mean no category, beside Uncategorized"
    add("--ignore-label", nargs="+", action="extend", metavar="LABEL", help=ignore_help)


def read_inputs(arguments: argparse.Namespace) -> "Inputs":
    from pgmwn_fast.data.catalogue import category_names, read_catalogue
    from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
    from pgmwn_fast.data.descriptions import check_descriptions, read_descriptions
    from pgmwn_fast.data.formats.source import FileOptions
    from pgmwn_fast.data.reading import Reading
    from pgmwn_fast.data.splitting import Inputs

    others = [arguments.valid, arguments.test, arguments.meta_data]
    has_queries = arguments.task == "relevance"
    if arguments.query_column and not has_queries:
        raise UserError("--query-column needs --task relevance")
    if arguments.data is None:
        if any(others):
            raise UserError("--valid, --test and --meta-data need --data")
        logger.info("No --data was given: using a synthetic catalogue with a long tail and wrong labels.")
        return Inputs(demo_pairs() if has_queries else demo_catalogue())
    reading = Reading(
        text_columns=tuple(arguments.text_column or ()),
        label_column=arguments.label_column,
        group_column=arguments.group_column,
        category_depth=arguments.category_depth,
        category_separator=arguments.category_separator,
        ignored_labels=tuple(arguments.ignore_label or ()),
        descriptions=read_descriptions(arguments.categories) if arguments.categories else {},
        has_queries=has_queries,
        query_column=arguments.query_column,
    )
    options = FileOptions(arguments.encoding, arguments.sheet, arguments.products)
    data = read_catalogue(arguments.data, reading, options)
    categories = category_names(data.labels)
    if arguments.categories:
        check_descriptions(reading.descriptions, categories)
    reading = data.reading.for_other_file()
    parts = zip(others, ("valid", "test", "train"), strict=True)
    return Inputs(
        data,
        *(path and read_catalogue(path, reading, options, categories).part(name) for path, name in parts),
    )
