"""Reads a command's flags from a TOML file, and writes a run's flags to one."""

import argparse
import tomllib
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w

from pgmwn_fast.cli.flags import FLAGGED, flag_of
from pgmwn_fast.config import DEFAULTS, OPTIONS, TrainConfig
from pgmwn_fast.errors import UserError

# What happens to earlier results is decided on the command line, each time.
_NEVER_IN_A_FILE = {"help", "settings", "overwrite", "resume"}


def add_settings_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "TOML with options by name, such as a run's settings.toml; the command line wins"
    parser.add_argument("--settings", type=Path, metavar="FILE", help=help_text)


def stored_flags(config: TrainConfig) -> dict[str, Any]:
    """Returns the value of each flag that has one and that decides the result. A switch has True if it is given."""
    values = {}
    for name in FLAGGED:
        value = getattr(config, name)
        if name == "label_column" and isinstance(value, list) and len(value) == 1:
            value = value[0]  # as a stopped run of any release has it
        if value is not None and OPTIONS[name].stored:
            values[flag_of(name)] = value != DEFAULTS[name] if isinstance(value, bool) else value
    return values


def write_settings(path: Path, config: TrainConfig) -> None:
    """Writes the flags that repeat a run from any folder."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return str(value.absolute()) if isinstance(value, Path) else value

    table = {flag.removeprefix("--"): plain(value) for flag, value in stored_flags(config).items()}
    if config.encoder and Path(config.encoder).is_dir():
        table["encoder"] = plain(Path(config.encoder))
    path.write_text(tomli_w.dumps(table), encoding="utf-8", errors="replace")


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    named = {action.option_strings[-1].removeprefix("--"): action for action in parser._actions}
    return {name: action for name, action in named.items() if name not in _NEVER_IN_A_FILE}


def with_settings_file(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Fills in the flags that `argv` leaves out from the file of `--settings`, if there is one."""
    path = getattr(arguments, "settings", None)
    if path is None:
        return arguments
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}") from None
    actions, preset = _actions(parser), argparse.Namespace()
    for key, value in table.items():
        name = key.lower().replace("_", "-").removeprefix("--")
        if name in _NEVER_IN_A_FILE:
            raise UserError(f"{path}: give --{name} on the command line, not in the file")
        if name not in actions:
            hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, actions, 1))
            raise UserError(f"{path}: {key!r} is not an option of {parser.prog}.{hint}")
        action = actions[name]
        try:
            value = _parsed(action, value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{path}: {key} cannot be {value!r}: {error}") from None
        # The command line would add to a list from the file, where it should replace it.
        if not isinstance(value, list) or getattr(arguments, action.dest) == action.default:
            setattr(preset, action.dest, value)
    return parser.parse_args(argv, preset)


def _parsed(action: argparse.Action, value: Any) -> Any:
    """Converts a value from the file as the parser would convert it from the command line."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("it is true or false")
        return action.const if value else action.default
    if action.nargs in ("+", "*"):
        items = value if isinstance(value, list) else [value]
        return [_single(action, item) for item in items] or action.default
    return _single(action, value)


def _single(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        raise ValueError("it is one number, or one text in quote marks")
    value = action.type(str(value)) if callable(action.type) else str(value)
    if action.choices and value not in action.choices:
        raise ValueError(f"it is one of {', '.join(action.choices)}")
    return value.expanduser() if isinstance(value, Path) else value
