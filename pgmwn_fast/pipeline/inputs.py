"""Reads the labelled files that a config names. Importing this does not load torch, so bad input fails at once."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import Catalogue, read_catalogue
from pgmwn_fast.data.corrections import with_corrections
from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
from pgmwn_fast.data.descriptions import check_descriptions, read_descriptions
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.labels import category_names
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.errors import UserError
from pgmwn_fast.pipeline.imports import lasting_objects

if TYPE_CHECKING:
    from pgmwn_fast.models.saved import ModelCard

logger = logging.getLogger(__name__)


def read_inputs(config: TrainConfig) -> Inputs:
    """Reads the files, or makes up a catalogue if there are none, and applies the corrections."""
    has_queries = config.task == "relevance"
    if config.data is None:
        if config.valid or config.test or config.meta_data:
            raise UserError("--valid, --test and --meta-data need --data")
        logger.info("No --data was given: using a synthetic catalogue with a long tail and wrong labels.")
        return Inputs(_corrected(demo_pairs() if has_queries else demo_catalogue(), config))
    reading = Reading(
        text_columns=tuple(config.text_column or ()),
        label_column=config.label_column,
        group_column=config.group_column,
        category_depth=config.category_depth,
        category_separator=config.category_separator,
        ignored_labels=tuple(config.ignore_label or ()),
        descriptions=read_descriptions(config.categories) if config.categories else {},
        has_queries=has_queries,
        query_column=config.query_column,
    )
    options = FileOptions(config.encoding, config.sheet, config.products)
    data = read_catalogue(config.data, reading, options)
    categories = category_names(data.labels)
    if config.categories:
        check_descriptions(reading.descriptions, categories)

    def read_other(path: Path | None, part: str) -> Catalogue | None:
        if path is None:
            return None
        return read_catalogue(path, data.reading.for_other_file(), options, categories).part(part)

    valid, test = read_other(config.valid, "valid"), read_other(config.test, "test")
    trusted = read_other(config.meta_data, "train")
    return Inputs(_corrected(data, config), valid, test, trusted)


def earlier_card(config: TrainConfig) -> "ModelCard | None":
    """Reads the card of the model that the run starts from, if there is one."""
    if config.init_from is None:
        return None
    with lasting_objects():
        from pgmwn_fast.models.saved import read_card

    return read_card(config.init_from)


def _corrected(data: Catalogue, config: TrainConfig) -> Catalogue:
    if not config.corrections:
        return data
    earlier = earlier_card(config)  # it may have categories that were added since, and that no row has yet
    return with_corrections(data, config.corrections, earlier.categories if earlier else ())
