"""The options that `predict` and `evaluate` share."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.command_line import FORMATS, Parser
from pgmwn_fast.errors import UserError

if TYPE_CHECKING:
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
