"""The options that `train` and `compare` share."""

import argparse
from dataclasses import replace

from pgmwn_fast.command_line import Parser
from pgmwn_fast.methods.recipes import AWP_GAMMA, METHODS, RECIPES, SWITCHES, TASKS, choose_recipe
from pgmwn_fast.settings import Settings

METHOD_HELP = f"one of {', '.join(METHODS)}; then any of {', '.join(f':{name}' for name in SWITCHES)}"
_TECHNIQUES = ("awp", "awp_epsilon", "dropout_samples", "label_smoothing", "ema", "swa", "average_best")


def add_training_options(parser: Parser) -> None:
    add, defaults = parser.add_argument, Settings()
    add("--encoder", metavar="NAME_OR_FOLDER", help="default: a MiniLM that reads the titles' language")
    add(
        "--recipe",
        choices=RECIPES,
        default="default",
        help="paper is PGMWN, or for relevance MetaSoul, as printed",
    )
    add("--epochs", type=int, metavar="N", help="default: 3, or 2 for pairs; more for a small file")
    add("--max-steps", type=int, metavar="N", help="train for N steps, or --epochs if that is less")
    add(
        "--batch-size",
        type=int,
        default=defaults.batch_size,
        metavar="N",
        help="over all GPUs (default: %(default)s)",
    )
    add(
        "--micro-batch-size",
        type=int,
        metavar="N",
        help="run N rows at once, for less memory and the same mathematics",
    )
    add("--learning-rate", type=float, metavar="RATE", help="the encoder's; the others keep their ratio")
    add("--max-tokens", type=int, metavar="N", help="longer texts are cut (default: 64, or 128 for pairs)")
    add("--meta-every", type=int, metavar="K", help=f"default: every {defaults.recipe.meta_every} steps")
    add("--simcse-steps", type=int, metavar="N", help="default: none, or an epoch with --recipe paper")
    awp_help = f"adversarial weight perturbation (GAMMA by default {AWP_GAMMA}; 0 turns it off)"
    add("--awp", type=float, nargs="?", const=AWP_GAMMA, metavar="GAMMA", help=awp_help)
    add("--awp-epsilon", type=float, metavar="E", help=f"its bound (default: {defaults.recipe.awp_epsilon})")
    add("--dropout-samples", type=int, metavar="K", help="multi-sample dropout before the head")
    add("--label-smoothing", type=float, metavar="E", help="the target's share that goes to the other labels")
    add("--ema", type=float, metavar="DECAY", help="keep a moving average of the weights, such as 0.99")
    add(
        "--swa", choices=["constant", "cyclical"], help="stochastic weight averaging, at such a learning rate"
    )
    add("--average-best", type=float, nargs="+", metavar="WEIGHT", help="average the best epochs, best first")
    parser.add_hardware()
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="run every step eagerly")


def settings_from(arguments: argparse.Namespace, method: str, seed: int) -> Settings:
    recipe = choose_recipe(arguments.recipe, method, vars(arguments).get("task", TASKS[0]))
    recipe = replace(
        recipe, **{name: value for name in _TECHNIQUES if (value := vars(arguments).get(name)) is not None}
    )
    if arguments.meta_every is not None and recipe.meta_every:
        recipe = replace(recipe, meta_every=arguments.meta_every)
    if (rate := arguments.learning_rate) is not None:
        recipe = replace(recipe.at_rate(rate / recipe.encoder_rate), encoder_rate=rate)  # with no rounding
    given = {name: value for name, value in vars(arguments).items() if name in Settings.__dataclass_fields__}
    given.update(recipe=recipe, seed=seed, init_from=(start := given.get("init_from")) and str(start))
    return Settings(**given)
