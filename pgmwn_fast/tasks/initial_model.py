"""The model that a run starts with: a pretrained encoder under a new head, or the model of --init-from."""

import logging
import zlib
from pathlib import Path

import torch

from pgmwn_fast.data.catalogue import Catalogue, category_names
from pgmwn_fast.errors import UserError
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.languages import choose_encoder, warn_if_unreadable
from pgmwn_fast.models.loading import load_encoder
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.ops import verify_kernels
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.warm_start import Start
from pgmwn_fast.training.hardware import mixed_precision

_CHECKED_WEIGHTS = 2**16  # per parameter: all of a multilingual encoder would take a second

logger = logging.getLogger(__name__)


def encoder_name(settings: Settings, data: Catalogue) -> str:
    if settings.init_from is None:
        return settings.encoder or choose_encoder(data.titles, data.locales)
    if settings.encoder:  # as in the earlier run's settings.toml
        logger.info("The encoder is that of --init-from, and not %s.", settings.encoder)
    return str(Path(settings.init_from, "encoder"))


def initial_model(data: Catalogue, settings: Settings, device: torch.device, start: Start) -> TrainedModel:
    recipe, categories = settings.recipe, category_names(data.labels)
    if len(categories) < 2:
        raise UserError(f"training needs at least 2 categories, and every row is labelled {categories[0]!r}")
    assert settings.encoder is not None
    if start.model is None:
        encoder, tokenizer = load_encoder(settings.encoder, recipe.pooling)
        classifier = Classifier(encoder, HEADS[recipe.head](len(categories), encoder.width)).to(device)
        max_tokens = recipe.max_tokens
    else:
        earlier = start.model_for(data, categories)
        classifier, tokenizer, max_tokens = earlier.classifier, earlier.tokenizer, earlier.card.max_tokens
    warn_if_unreadable(settings.encoder, tokenizer, data.titles)
    if settings.amp:
        classifier.precision = mixed_precision(device)
        if classifier.precision is None:
            logger.info(
                "This processor has no bfloat16 instructions, so --amp uses float32, which is faster here."
            )
    for message in verify_kernels(device):
        logger.warning(message)
    max_tokens = min(settings.max_tokens or max_tokens, classifier.encoder.max_tokens)
    card = ModelCard(recipe.head, recipe.pooling, max_tokens, data.reading, categories)
    return TrainedModel(classifier, tokenizer, card)


def origin(model: TrainedModel, training: Examples) -> str:
    """Changes with the pretrained encoder's weights or tokenizer."""
    checksum = zlib.crc32(training.tokens.ids.data)
    for parameter in model.classifier.encoder.parameters():
        start = parameter.detach().flatten()[:_CHECKED_WEIGHTS]
        checksum = zlib.crc32(start.cpu().numpy().data, checksum)
    return f"{checksum:08x}"
