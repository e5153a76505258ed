"""Train a categorizer on labelled product titles, and list the labels that look wrong."""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pgmwn_fast.command_line import Parser, run_command
from pgmwn_fast.errors import UserError
from pgmwn_fast.report.outputs import free_run_folder, output_folder
from pgmwn_fast.settings import METHODS, RECIPES, Settings

logger = logging.getLogger("pgmwn_fast")


def _parser() -> Parser:
    parser, defaults = Parser("train", __doc__), Settings()
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="labelled titles as CSV (default: a synthetic demo catalogue)",
    )
    add(
        "--valid",
        type=Path,
        metavar="FILE",
        help="rows that choose the best epoch (default: a tenth of --data)",
    )
    add(
        "--test", type=Path, metavar="FILE", help="rows to report on (default without --valid: another tenth)"
    )
    add("--meta-data", type=Path, metavar="FILE", help="trusted rows for the meta batches")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for the model and its results (default: a new pgmwn-run folder)",
    )
    add("--overwrite", action="store_true", help="replace the run in --out, once the new one has succeeded")
    parser.add_columns("found by name", with_label=True)
    add("--encoder", default=defaults.encoder, metavar="NAME_OR_FOLDER", help="default: %(default)s")
    add("--recipe", choices=RECIPES, default="default", help="paper is PGMWN as printed")
    add("--method", choices=METHODS, default=defaults.method, help="the base loss (default: %(default)s)")
    add(
        "--epochs",
        type=int,
        metavar="N",
        help=f"at most (default: {defaults.recipe.epochs}; more for a small file)",
    )
    add("--max-steps", type=int, metavar="N", help="stop after N steps")
    add("--batch-size", type=int, default=defaults.batch_size, metavar="N", help="default: %(default)s")
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help="the encoder's peak rate; the head's keeps its ratio",
    )
    add(
        "--max-tokens",
        type=int,
        default=defaults.max_tokens,
        metavar="N",
        help="per text (default: %(default)s)",
    )
    add(
        "--meta-every",
        type=int,
        metavar="K",
        help=f"steps per meta step (default: {defaults.recipe.meta_every})",
    )
    add(
        "--simcse-steps",
        type=int,
        metavar="N",
        help="of stage 1 (default: none; an epoch for --recipe paper)",
    )
    add("--seed", type=int, default=defaults.seed, metavar="N", help="default: %(default)s")
    parser.add_hardware()
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="run every step eagerly")
    return parser


def _settings(arguments: argparse.Namespace) -> Settings:
    recipe = RECIPES[arguments.recipe]
    if arguments.meta_every is not None:
        recipe = replace(recipe, meta_every=arguments.meta_every)
    if (rate := arguments.learning_rate) is not None:
        recipe = replace(recipe, encoder_rate=rate, head_rate=recipe.head_rate * rate / recipe.encoder_rate)
    given = {name: value for name, value in vars(arguments).items() if name in Settings.__dataclass_fields__}
    return Settings(**given | {"recipe": recipe})


def _train(arguments: argparse.Namespace) -> None:
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.demo import demo_catalogue

    settings, out = _settings(arguments), arguments.out or free_run_folder()
    paths = [arguments.data, arguments.valid, arguments.test, arguments.meta_data]
    if arguments.data is None and any(paths):
        raise UserError("--valid, --test and --meta-data need --data")
    with output_folder(out, arguments.overwrite) as folder:
        columns = arguments.text_column or (), arguments.label_column
        data, valid, test, trusted = (path and read_catalogue(path, *columns) for path in paths)
        if data is None:
            logger.info("No --data was given: using a synthetic catalogue with a long tail and wrong labels.")
            data = demo_catalogue()
        else:
            logger.info("Text: %s. Label: %s.", " + ".join(data.text_columns), data.label_column)

        from pgmwn_fast.report.audit import write_audit
        from pgmwn_fast.tasks.fitting import fit  # seconds of imports, so only once the input has passed

        run = fit(data, settings, valid, test, trusted)
        run.model.save(folder)
        write_audit(folder / "label_audit.csv", data, run.audit, run.model.card.categories)
        metrics = run.metrics | {"synthetic_data": arguments.data is None}
        (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
    for part in ("valid", "test"):
        if metrics[part] is not None:
            print(f"{part}:", ", ".join(f"{name} {value:.3f}" for name, value in metrics[part].items()))
    print(f"The model, metrics.json and label_audit.csv are in {out}")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _train, argv)


if __name__ == "__main__":
    sys.exit(main())
