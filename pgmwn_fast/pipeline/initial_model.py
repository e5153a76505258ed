"""Builds the model that a run starts with: a pretrained encoder under a new head, or an earlier model."""

import logging
import zlib

import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import Catalogue, category_names
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.encoder import Encoder
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.languages import choose_encoder, warn_if_unreadable
from pgmwn_fast.models.loading import load_encoder
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.ops import verify_kernels
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.hardware import mixed_precision

_CHECKED_WEIGHTS = 2**16  # per parameter: all of a multilingual encoder would take a second

logger = logging.getLogger(__name__)


def encoder_name(config: TrainConfig, data: Catalogue) -> str:
    """Names the encoder: the earlier model's, the one that was given, or one that reads the titles."""
    if config.init_from is None:
        return config.encoder or choose_encoder(data.titles, data.locales)
    if config.encoder:  # as in the earlier run's settings.toml
        logger.info("The encoder is that of --init-from, and not %s.", config.encoder)
    return str(config.init_from / "encoder")


def initial_model(
    config: TrainConfig, data: Catalogue, device: torch.device, start: WarmStart
) -> TrainedModel:
    recipe, categories = config.chosen_recipe, category_names(data.labels)
    if len(categories) < 2:
        raise UserError(f"training needs at least 2 categories, and every row is labelled {categories[0]!r}")
    assert config.encoder is not None
    if start.model is None:
        encoder, tokenizer = load_encoder(config.encoder, recipe.pooling)
        classifier = Classifier(encoder, HEADS[recipe.head](len(categories), encoder.width)).to(device)
        max_tokens, record, is_padded = recipe.max_tokens, None, False
    else:
        earlier = start.model_for(data, categories)
        classifier, tokenizer, max_tokens = earlier.classifier, earlier.tokenizer, earlier.card.max_tokens
        record, is_padded = earlier.record, earlier.card.is_padded
    warn_if_unreadable(config.encoder, tokenizer, data.titles)
    if config.amp:
        classifier.precision = mixed_precision(device)
        if classifier.precision is None:
            logger.info("This processor has no bfloat16 instructions, so --amp keeps float32 activations.")
    for message in verify_kernels(device, (classifier.precision or torch.float32,)):
        logger.warning(message)
    max_tokens = min(config.max_tokens or max_tokens, classifier.encoder.max_tokens)
    card = ModelCard(recipe.head, recipe.pooling, max_tokens, data.reading, categories, is_padded=is_padded)
    return TrainedModel(classifier, tokenizer, card, record=record)


def fingerprint(encoder: Encoder, tokens: Tokens) -> str:
    """Returns a checksum that changes with the pretrained encoder's weights or its tokenizer."""
    checksum = zlib.crc32(tokens.ids.data)
    for parameter in encoder.parameters():
        start = parameter.detach().flatten()[:_CHECKED_WEIGHTS]
        checksum = zlib.crc32(start.cpu().numpy().data, checksum)
    return f"{checksum:08x}"
