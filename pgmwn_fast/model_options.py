"""The options that the commands on saved models share."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.command_line import FORMATS, Parser
from pgmwn_fast.disk import writing_to
from pgmwn_fast.errors import UserError
from pgmwn_fast.report.outputs import output_folder, refuse_to_replace

if TYPE_CHECKING:
    from pgmwn_fast.report.evaluation import Evaluation
    from pgmwn_fast.tasks.ensemble import Ensemble

logger = logging.getLogger(__name__)


def add_model_options(parser: Parser) -> None:
    add, several = parser.add_argument, "extend"
    model_help = "the --out folder of a run; several are averaged"
    add("--model", type=Path, nargs="+", action=several, required=True, metavar="DIR", help=model_help)
    add("--data", type=Path, required=True, metavar="FILE", help=FORMATS)
    add(
        "--weights", type=float, nargs="+", action=several, metavar="W", help="one per model (default: equal)"
    )
    add("--locales", nargs="+", action=several, metavar="LIST", help="one per model, such as: all us es,jp")
    gains_help = "to rank pairs by: LABEL=GAIN each, or four numbers for E, S, C, I (default: 1 0.1 0.01 0)"
    add("--gains", nargs="+", metavar="GAIN", help=gains_help)
    precision_help = (
        "flag the rows that a person must check, for the others to have this precision, such as 0.9"
    )
    add("--min-precision", type=float, metavar="P", help=precision_help)
    add(
        "--valid", type=Path, metavar="FILE", help="labelled rows to fit that on (default: those of training)"
    )
    parser.add_columns("as in training")
    parser.add_file_options()
    parser.add_hardware()


def open_models(arguments: argparse.Namespace) -> tuple["Ensemble", list[float] | None]:
    """The models, and the gain of each label if they rank pairs."""
    from pgmwn_fast.data.relevance import label_gains
    from pgmwn_fast.tasks.ensemble import Ensemble, open_model

    models = [open_model(folder, arguments.device, arguments.amp) for folder in arguments.model]
    ensemble = Ensemble(models, arguments.weights, arguments.locales)
    if not ensemble.card.reading.has_queries:
        if arguments.gains or arguments.query_column:
            raise UserError("--gains and --query-column are for a model of --task relevance")
        return ensemble, None
    if (gains := label_gains(ensemble.card.categories, arguments.gains)) is None:
        logger.info("To rank by these labels, give each its worth: --gains LABEL=GAIN ...")
    return ensemble, gains


def evaluation(
    models: "Ensemble", arguments: argparse.Namespace, path: Path, part: str, gains: list[float] | None = None
) -> "Evaluation":
    """On the labelled rows of `path`, or on those that it marks as `part`."""
    from pgmwn_fast.data.catalogue import read_catalogue
    from pgmwn_fast.data.formats.source import FileOptions
    from pgmwn_fast.report.evaluation import Evaluation
    from pgmwn_fast.tasks.scoring import label_indices, score_catalogue

    card = models.card
    reading = card.reading.for_other_file(
        arguments.text_column, arguments.label_column, arguments.query_column
    )
    options = FileOptions(arguments.encoding, arguments.sheet, arguments.products)
    data = read_catalogue(path, reading, options, card.categories).part(part)
    targets = label_indices(data, card.categories, str(path))
    return Evaluation(data, card.categories, *score_catalogue(models, data, targets, gains))


def limit_for(models: "Ensemble", arguments: argparse.Namespace) -> float | None:
    """The lowest confidence that needs no review, if --min-precision asks for one."""
    from pgmwn_fast.report.acceptance import confidence_limits, review_limit

    if arguments.min_precision is None:
        if arguments.valid:
            raise UserError("--valid needs --min-precision")
        return None
    limits = models.card.confidence_limits
    if arguments.valid:
        limits = confidence_limits(evaluation(models, arguments, arguments.valid, "valid").predictions)
    elif len(arguments.model) > 1:
        raise UserError("--min-precision on several models needs labelled rows as --valid")
    return review_limit(limits, arguments.min_precision)


def add_copy_options(parser: Parser) -> None:
    """For a command that makes a new folder from a model."""
    parser.add_argument("--model", type=Path, required=True, metavar="DIR", help="it stays as it is")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace what --out holds")


@contextmanager
def model_copy(arguments: argparse.Namespace) -> Iterator[Path]:
    refuse_to_replace(arguments.out, {"--model": [arguments.model, arguments.model / "encoder"]})
    with writing_to(arguments.out), output_folder(arguments.out, arguments.overwrite) as staging:
        yield staging
