"""What the commands share. Importing this does not load torch, so `--help` is quick."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from pgmwn_fast.errors import UserError

FORMATS = "CSV, TSV, xlsx, Parquet, JSON, JSON Lines or fastText lines, gzipped or not"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"pgmwn-fast {command}", description=description)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def add_columns(self, default: str, with_query: bool = True) -> None:
        self.add_argument(
            "--text-column",
            nargs="+",
            action="extend",
            metavar="NAME",
            help=f"the columns to read and join (default: {default})",
        )
        if with_query:
            self.add_argument("--query-column", metavar="NAME", help=f"for relevance (default: {default})")
        self.add_argument("--label-column", metavar="NAME", help=f"the category column (default: {default})")

    def add_file_options(self, with_products: bool = True) -> None:
        self.add_argument(
            "--encoding", metavar="NAME", help="of text files, such as cp1252 (default: detected)"
        )
        self.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the one with the columns)")
        if with_products:
            products_help = "the products' text, for files that have only their ids, as ESCI's do"
            self.add_argument("--products", type=Path, metavar="FILE", help=products_help)

    def add_hardware(self) -> None:
        self.add_argument("--amp", action="store_true", help="mixed precision, where the hardware has it")
        self.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")


def run_command(
    parser: Parser, action: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs `action` with messages on standard error, and returns the exit status."""
    arguments = parser.parse_args(argv)
    logger, handler = logging.getLogger("pgmwn_fast"), logging.StreamHandler()
    # Under torchrun the first process speaks for all.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        action(arguments)
    except UserError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    finally:
        logger.removeHandler(handler)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
