"""Declares and applies the flags that the commands on saved models share."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.cli.command import Parser
from pgmwn_fast.cli.flags import add_flags
from pgmwn_fast.config import FORMATS
from pgmwn_fast.data.io.disk import writing_to
from pgmwn_fast.data.io.outputs import output_folder
from pgmwn_fast.errors import UserError
from pgmwn_fast.pipeline.imports import lasting_objects

if TYPE_CHECKING:
    from pgmwn_fast.inference.evaluation import Evaluation
    from pgmwn_fast.inference.predictor import Predictor

logger = logging.getLogger(__name__)


def add_model_flags(parser: Parser) -> None:
    add = parser.add_argument
    model_help = "the --out folder of a run; several are averaged"
    add("--model", type=Path, nargs="+", action="extend", required=True, metavar="DIR", help=model_help)
    add("--data", type=Path, required=True, metavar="FILE", help=FORMATS)
    add(
        "--weights",
        type=float,
        nargs="+",
        action="extend",
        metavar="W",
        help="one per model (default: equal)",
    )
    add("--locales", nargs="+", action="extend", metavar="LIST", help="one per model, such as: all us es,jp")
    gains_help = "to rank pairs by: LABEL=GAIN each, or four numbers for E, S, C, I (default: 1 0.1 0.01 0)"
    add("--gains", nargs="+", metavar="GAIN", help=gains_help)
    precision_help = (
        "flag the rows that a person must check, for the others to have this precision, such as 0.9"
    )
    add("--min-precision", type=float, metavar="P", help=precision_help)
    valid_help = "labelled rows to fit that on (default: those of training)"
    add("--valid", type=Path, metavar="FILE", help=valid_help)
    add_flags(parser, "text_column", "query_column", "label_column", "encoding", "sheet", "products")
    add_flags(parser, "amp", "device")
    add("--fast", action="store_true", help="answer faster, for at most 0.5 points of accuracy")


def open_predictor(arguments: argparse.Namespace) -> tuple["Predictor", list[float] | None]:
    """Opens the models as one predictor. Returns it with each label's gain, if it ranks pairs."""
    with lasting_objects():
        from pgmwn_fast.data.relevance import label_gains
        from pgmwn_fast.inference.ensemble import Ensemble
        from pgmwn_fast.inference.predictor import Predictor
        from pgmwn_fast.training.hardware import keep_freed_memory

    keep_freed_memory()
    options = arguments.device, arguments.amp, arguments.fast
    with lasting_objects():  # transformers imports the rest of itself, and Triton, when a model is opened
        members = [Predictor.load(folder, *options) for folder in arguments.model]
    predictor = Ensemble(members, arguments.weights, arguments.locales)
    if not predictor.card.reading.has_queries:
        if arguments.gains or arguments.query_column:
            raise UserError("--gains and --query-column are for a model of --task relevance")
        return predictor, None
    gains = label_gains(predictor.card.categories, arguments.gains)
    if gains is None:
        logger.info("To rank by these labels, give each its worth: --gains LABEL=GAIN ...")
    return predictor, gains


def evaluate_file(
    predictor: "Predictor", arguments: argparse.Namespace, path: Path, part: str, gains: list[float] | None
) -> "Evaluation":
    """Scores the labelled rows of `path`, or those that its `split` column marks as `part`."""
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.io.source import FileOptions
    from pgmwn_fast.data.splits import label_targets
    from pgmwn_fast.inference.evaluation import evaluate

    card = predictor.card
    reading = card.reading.for_other_file(
        arguments.text_column, arguments.label_column, arguments.query_column
    )
    options = FileOptions(arguments.encoding, arguments.sheet, arguments.products)
    data = read_catalogue(path, reading, options, card.categories).part(part)
    return evaluate(predictor, data, label_targets(data, card.categories, str(path)), gains)


def confidence_limit(predictor: "Predictor", arguments: argparse.Namespace) -> float | None:
    """Finds the lowest confidence that needs no review, if `--min-precision` asks for one."""
    return acceptance_limits(predictor, arguments, backs_off=False)[0]


def acceptance_limits(
    predictor: "Predictor", arguments: argparse.Namespace, backs_off: bool
) -> tuple[float | None, float | None]:
    """Finds that confidence and, if the command `backs_off`, the lowest probability at which a parent is accepted."""
    from pgmwn_fast.inference.acceptance import confidence_limits, review_limit
    from pgmwn_fast.inference.back_off import fit_parent_limits, parent_limit

    precision = arguments.min_precision
    if precision is None:
        if arguments.valid or backs_off:
            raise UserError(f"{'--valid' if arguments.valid else '--back-off'} needs --min-precision")
        return None, None
    if not arguments.valid:
        if len(arguments.model) > 1:
            raise UserError("--min-precision on several models needs labelled rows as --valid")
        limit = review_limit(predictor.confidence_limits, precision)
        return limit, parent_limit(predictor.parent_limits, precision) if backs_off else None

    data, _, _, found, _ = evaluate_file(predictor, arguments, arguments.valid, "valid", gains=None)
    limits = confidence_limits(found)
    limit = review_limit(limits, precision)
    if not backs_off:
        return limit, None
    probabilities = (chunk for _, chunk in predictor.probabilities(data.texts))
    of_parents = fit_parent_limits(
        predictor.tree, probabilities, data.labels, found.is_right, found.counts, limits
    )
    return limit, parent_limit(of_parents, precision)


def add_copy_flags(parser: Parser) -> None:
    """Adds the flags of a command that makes a new folder from a model."""
    parser.add_argument("--model", type=Path, required=True, metavar="DIR", help="it stays as it is")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in --out")


@contextmanager
def model_copy(arguments: argparse.Namespace) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `--out` if the block succeeds."""
    with writing_to(arguments.out), output_folder(arguments.out, arguments.overwrite) as staging:
        yield staging
