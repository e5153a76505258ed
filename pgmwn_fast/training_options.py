"""The options that `train` and `compare` share."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.command_line import Parser
from pgmwn_fast.errors import UserError
from pgmwn_fast.recipes import METHODS, RECIPES, SWITCHES, choose_recipe
from pgmwn_fast.settings import Settings

if TYPE_CHECKING:
    from pgmwn_fast.data.splitting import Inputs

METHOD_HELP = f"one of {', '.join(METHODS)}; then any of {', '.join(f':{name}' for name in SWITCHES)}"

logger = logging.getLogger(__name__)


def add_training_options(parser: Parser) -> None:
    add, defaults = parser.add_argument, Settings()
    add("--data", type=Path, metavar="FILE", help="labelled titles as CSV (default: a synthetic catalogue)")
    add("--valid", type=Path, metavar="FILE", help="rows to pick the best epoch (default: a tenth of --data)")
    add("--test", type=Path, metavar="FILE", help="rows to report on (without --valid: another tenth)")
    add("--meta-data", type=Path, metavar="FILE", help="trusted rows for the meta batches")
    parser.add_columns("found by name", with_label=True)
    add("--encoder", default=defaults.encoder, metavar="NAME_OR_FOLDER", help="default: %(default)s")
    add("--recipe", choices=RECIPES, default="default", help="paper is PGMWN as printed")
    add("--epochs", type=int, metavar="N", help=f"default: {defaults.recipe.epochs}, more for a small file")
    add("--max-steps", type=int, metavar="N", help="train for N steps, or --epochs if that is less")
    add("--batch-size", type=int, default=defaults.batch_size, metavar="N", help="default: %(default)s")
    add("--learning-rate", type=float, metavar="RATE", help="the encoder's; the others keep their ratio")
    add("--max-tokens", type=int, default=defaults.max_tokens, metavar="N", help="default: %(default)s")
    add("--meta-every", type=int, metavar="K", help=f"default: every {defaults.recipe.meta_every} steps")
    add("--simcse-steps", type=int, metavar="N", help="default: none, or an epoch with --recipe paper")
    parser.add_hardware()
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="run every step eagerly")


def settings_from(arguments: argparse.Namespace, method: str, seed: int) -> Settings:
    recipe = choose_recipe(arguments.recipe, method)
    if arguments.meta_every is not None and recipe.meta_every:
        recipe = replace(recipe, meta_every=arguments.meta_every)
    if (rate := arguments.learning_rate) is not None:
        factor = rate / recipe.encoder_rate
        recipe = replace(
            recipe,
            encoder_rate=rate,
            word_rate=recipe.word_rate * factor,
            head_rate=recipe.head_rate * factor,
        )
    given = {name: value for name, value in vars(arguments).items() if name in Settings.__dataclass_fields__}
    given.update(recipe=recipe, seed=seed)
    return Settings(**given)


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
    logger.info("Text: %s. Label: %s.", " + ".join(data.text_columns), data.label_column)
    return Inputs(data, *(path and read_catalogue(path, *columns) for path in others))
