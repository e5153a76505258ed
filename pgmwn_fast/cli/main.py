"""Meta-reweighted training for long-tailed product catalogues with wrong labels."""

import argparse
import sys
from collections.abc import Sequence

from pgmwn_fast.cli import (
    add_categories,
    compare,
    doctor,
    evaluate,
    export,
    inspect,
    predict,
    remove_categories,
    train,
)

COMMANDS = {
    "inspect": inspect,
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "compare": compare,
    "add-categories": add_categories,
    "remove-categories": remove_categories,
    "export": export,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="pgmwn-fast", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    return COMMANDS[parser.parse_args(argv[:1]).command].main(argv[1:])
