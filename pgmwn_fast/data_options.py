"""The options that name the labelled files and say how to read them."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.command_line import Parser
from pgmwn_fast.errors import UserError

if TYPE_CHECKING:
    from pgmwn_fast.data.splitting import Inputs

logger = logging.getLogger(__name__)


def add_data_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="labelled titles as CSV (default: a synthetic catalogue)")
    add("--valid", type=Path, metavar="FILE", help="rows to pick the best epoch (default: a tenth of --data)")
    add("--test", type=Path, metavar="FILE", help="rows to report on (without --valid: another tenth)")
    add("--meta-data", type=Path, metavar="FILE", help="trusted rows for the meta batches")
    parser.add_columns("found by name", with_label=True)


def read_inputs(arguments: argparse.Namespace) -> "Inputs":
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.demo import demo_catalogue
    from pgmwn_fast.data.splitting import Inputs

    others = [arguments.valid, arguments.test, arguments.meta_data]
    if arguments.data is None:
        if any(others):
            raise UserError("--valid, --test and --meta-data need --data")
        logger.info("No --data was given: using a synthetic catalogue with a long tail and wrong labels.")
        return Inputs(demo_catalogue())
    columns = arguments.text_column or (), arguments.label_column
    data = read_catalogue(arguments.data, *columns)
    logger.info("Text: %s. Label: %s.", " + ".join(data.reading.text_columns), data.reading.label_column)
    return Inputs(data, *(path and read_catalogue(path, *columns) for path in others))
