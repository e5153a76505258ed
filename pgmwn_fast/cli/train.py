"""Train a categorizer on labelled product titles, and list the labels that look wrong."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.cli.command import Parser, run_command
from pgmwn_fast.cli.flags import FLAGGED, add_flags, config_from, flag_of
from pgmwn_fast.cli.settings_file import add_settings_flag, stored_flags, write_settings
from pgmwn_fast.pipeline.run_folder import RunFolder, default_run_folder

if TYPE_CHECKING:
    from pgmwn_fast.pipeline.result import TrainResult


def _train(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    out = arguments.out or default_run_folder(arguments.resume)

    from pgmwn_fast.pipeline.inputs import read_inputs
    from pgmwn_fast.pipeline.resumable import identity_of, train_into

    inputs = read_inputs(config)
    identity = identity_of(stored_flags(config), config, inputs, flag_of)
    folder = RunFolder(out, identity, arguments.resume, arguments.overwrite, config.corrections or ())
    result = train_into(folder, config, inputs, write_settings)
    if result is not None:
        _print_result(result, out)
    elif folder.was_finished:
        print(f"This run has already finished. Its results are in {out}")


def _print_result(result: "TrainResult", folder: Path) -> None:
    for name, part in (("valid", result.valid), ("test", result.test)):
        if part is not None:
            scores = [f"{key} {value:.3f}" for key, value in part.metrics.items() if isinstance(value, float)]
            print(f"{name}:", ", ".join(scores))
    if result.valid or result.test:
        print("These scores measure agreement with your labels, the wrong ones too.")
    true_accuracy = result.metrics["estimated_true_accuracy"]
    if true_accuracy is not None:
        print(f"Judged by the reviews, the accuracy against the true labels is about {true_accuracy:.0%}.")
    new_rows = result.metrics["new_rows"]
    if new_rows is not None:
        name, intervals = next(iter(new_rows["intervals"].items()))
        low, high = intervals["micro_accuracy"]
        score = "an accuracy" if true_accuracy is None else "an agreement with such labels"
        print(
            f"On new rows from the same source, expect {score} of {low:.1%} to {high:.1%} ({name}, 95% interval). "
            f"About {new_rows['unseen_category_share']:.1%} of them will have a category that the model has never "
            f"seen, and {new_rows['seen_once_category_share']:.1%} one that it has seen once."
        )
    print(f"The model, metrics.json and label_audit.csv are in {folder}")
    print("To improve it, fill in the top of review_queue.csv, and train again with that as --corrections.")
    unlabelled = result.splits.data.catalogue.unlabelled
    if unlabelled:
        print(f"unlabelled.csv has suggestions for the {len(unlabelled)} rows with no label.")
    print(f"Open {folder / 'report.html'} in a browser to see the results.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    add_flags(parser, *FLAGGED)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="for the model and its results (default: a new pgmwn-run)")
    add("--overwrite", action="store_true", help="replace the run in --out, once the new one has succeeded")
    add("--resume", action="store_true", help="go on from where the same command was stopped")
    add_settings_flag(parser)
    return run_command(parser, _train, argv)
