"""Runs a command: parses its flags, shows its messages and turns its errors into one line."""

import argparse
import io
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from pgmwn_fast.cli.flags import flag_of
from pgmwn_fast.cli.settings_file import with_settings_file
from pgmwn_fast.data.io.ownership import refuse_inputs
from pgmwn_fast.errors import AmbiguityError, OptionError, UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"pgmwn-fast {command}", description=description)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def run_command(
    parser: Parser,
    action: Callable[[argparse.Namespace], None],
    argv: Sequence[str] | None,
    messages: TextIO | None = None,
) -> int:
    """Runs `action` with its `messages`, by default on standard error, and returns the exit status."""
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a title's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("pgmwn_fast"), logging.StreamHandler(messages)
    # Under torchrun the first process speaks for all.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        arguments = with_settings_file(parser, arguments, argv)
        if getattr(arguments, "out", None):
            refuse_inputs(arguments.out, _inputs(arguments))
        action(arguments)
    except OptionError as error:
        return _fail(f"{flag_of(error.option)} {error.problem}")
    except AmbiguityError as error:
        command = [*parser.prog.split(), *(sys.argv[1:] if argv is None else argv)]
        _fail(f"{error.problem}. Run one of these:")
        for flags in error.choices:
            print(" ", shlex.join([*command, *flags]), file=sys.stderr)
        return 1
    except UserError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return _fail("out of memory")
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    finally:
        logger.removeHandler(handler)
    return 0


def _inputs(arguments: argparse.Namespace) -> dict[str, list[Path]]:
    """Lists, by flag, the files and folders that a command reads. Every path but `--out` is one."""
    inputs = {}
    for name, value in vars(arguments).items():
        if name == "encoder" and value:  # a name or a folder
            value = Path(value)
        values = value if isinstance(value, list) else [value]
        if name != "out":
            inputs["--" + name.replace("_", "-")] = [path for path in values if isinstance(path, Path)]
    return inputs


def _fail(message: str, status: int = 1) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return status
