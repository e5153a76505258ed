"""Turns the fields of `TrainConfig` into flags, and parsed flags back into a config."""

import argparse
from types import UnionType
from typing import Any, get_args, get_origin

from pgmwn_fast.config import DEFAULTS, OPTIONS, TYPES, TrainConfig

FLAGGED = [name for name, option in OPTIONS.items() if option.help]


def flag_of(name: str) -> str:
    """Spells a field as a flag. A switch that is on by default has a flag that turns it off."""
    prefix = "--no-" if DEFAULTS[name] is True else "--"
    return prefix + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(flag_of(name), dest=name, default=DEFAULTS[name], **_details(name))


def _details(name: str) -> dict[str, Any]:
    option, default, kind = OPTIONS[name], DEFAULTS[name], TYPES[name]
    if kind is bool:
        return {"action": "store_false" if default else "store_true", "help": option.help}
    details: dict[str, Any] = {"help": option.help, "metavar": option.metavar, "choices": option.choices}
    if default is not None:
        details["help"] += f" (default: {default})"
    if isinstance(kind, UnionType):  # with None
        kind = get_args(kind)[0]
    if get_origin(kind) is list:
        kind = get_args(kind)[0]
        # A repeated flag adds names or files to its list. Numbers count by their place, so they are replaced.
        details.update(nargs="+", action="store" if kind is float else "extend")
    if option.value_alone is not None:
        details.update(nargs="?", const=option.value_alone)
    return {**details, "type": kind}


def config_from(arguments: argparse.Namespace, **changes: Any) -> TrainConfig:
    given = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    return TrainConfig(**given | changes)
