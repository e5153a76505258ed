"""Runs PGMWN's Algorithm 1: splits the rows, trains each stage and audits the labels. Every rank does this."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.fields import title_place
from pgmwn_fast.data.splits import Splits
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.methods.audit import audit_labels
from pgmwn_fast.models.encoder import GeneralEncoder
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.models.weight_change import WeightChange, copy_weights
from pgmwn_fast.pipeline.finishing import Trained, finish
from pgmwn_fast.pipeline.initial_model import encoder_name, fingerprint, initial_model
from pgmwn_fast.pipeline.relabelling import Relabeller, Relabelling
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.stages import Stages, examples_of
from pgmwn_fast.pipeline.survey import Candidates, Survey
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.checkpoints import Checkpoints, saved_origins
from pgmwn_fast.training.hardware import choose_device
from pgmwn_fast.training.ranks import ALONE, Ranks

_WITH_DETAILS, _RELABELLED = "details-", "-relabelled"
_CANDIDATES = 3000


def fit(config: TrainConfig, inputs: Inputs) -> TrainResult:
    """Trains in this process alone, and writes nothing."""
    return finish(train(config, inputs))


def train(
    config: TrainConfig, inputs: Inputs, checkpoint_folder: Path | None = None, ranks: Ranks = ALONE
) -> Trained:
    """Trains the classifier. With a `checkpoint_folder`, it goes on from what that holds and saves there."""
    device = choose_device(config.device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        start = WarmStart.of(config, inputs.data, device)
        config = replace(config, encoder=encoder_name(config, inputs.data))
        partition = inputs.split(start.split_seed, start.trained_families)
        start.warn_of_trained_rows(inputs)
        torch.default_generator.manual_seed(config.seed)
        model = initial_model(config, inputs.data, device, start)
        began_with = (
            set()
            if checkpoint_folder is None
            else ranks.from_first(lambda: set(saved_origins(checkpoint_folder)))
        )
        recipe = config.chosen_recipe
        reads_details = bool(inputs.data.fields and recipe.ngram_weight and recipe.details)
        if not all(origin.startswith(_WITH_DETAILS) for origin in began_with):
            reads_details = False  # a stopped run goes on as it began
        card = model.card = _with_detail_columns(model.card) if reads_details else model.card
        splits = Splits.of(
            inputs, partition, card.categories, model.tokenizer, card.max_tokens, reads_details
        )
        if len(splits.held_out_rows) and model.held_out_change is not None:
            model.held_out_change.undo(model.classifier)  # so that an earlier model has not seen them
        origin = _origin(model, splits.data.tokens, began_with) if checkpoint_folder else ""
        origin = _WITH_DETAILS * reads_details + origin
        model.classifier.encoder.int8 = config.amp and config.int8

        relabelling, candidates = _study_labels(config, model, splits, ranks, start, origin, began_with)
        origin += _RELABELLED if relabelling else ""
        if relabelling and config.meta_every is None and not (recipe.exact_meta or splits.trusted):
            config = replace(config, meta_every=0)  # after the label model, meta steps have shown no gain
        checkpoints = None
        if checkpoint_folder is not None:
            checkpoints = Checkpoints(checkpoint_folder, config.checkpoint_seconds, origin, ranks)
        start.place_new_categories(model, splits)
        stages = Stages(config, model, relabelling.likeliest if relabelling else splits, checkpoints, ranks)
        return _run_stages(stages, start, splits, relabelling, candidates)


def _study_labels(
    config: TrainConfig,
    model: TrainedModel,
    splits: Splits,
    ranks: Ranks,
    start: WarmStart,
    origin: str,
    began_with: Collection[str],
) -> tuple[Relabelling | None, Candidates | None]:
    """Runs the label model if it has evidence, and finds the rows that the review queue will be chosen from."""
    if not config.chosen_recipe.label_model:
        return None, None
    survey, is_pretrained = Survey(model.classifier, splits, config.seed), start.model is None
    relabeller = Relabeller(survey, model.card.categories, splits, ranks, is_pretrained)
    # A stopped run goes on as it began.
    if origin not in began_with and (relabeller.has_evidence() or origin + _RELABELLED in began_with):
        relabelling = relabeller.run()
        return relabelling, survey.candidates(relabelling.anchor_rows, relabeller.given)
    if not is_pretrained:
        return None, None  # a warm start is too short to pay for the sample
    return None, survey.candidates(survey.sample(_CANDIDATES), relabeller.given)


def _with_detail_columns(card: ModelCard) -> ModelCard:
    names = list(card.reading.text_columns)
    del names[title_place(names)]
    return replace(card, reading=replace(card.reading, detail_columns=tuple(names)))


def _origin(model: TrainedModel, tokens: Tokens, began_with: Collection[str]) -> str:
    """Names the model that the run starts from, for its checkpoints.

    A run that began with its encoder padded goes on so. Formats 1 and 2 ran MPNet and ModernBERT that way.
    """
    encoder = model.classifier.encoder
    if began_with and not isinstance(encoder, GeneralEncoder):
        as_padded = fingerprint(GeneralEncoder(encoder.to_transformers(), encoder.pooling), tokens)
        if as_padded in began_with or as_padded + _RELABELLED in began_with:
            model.run_padded()
    return fingerprint(model.classifier.encoder, tokens)


def _run_stages(
    stages: Stages,
    start: WarmStart,
    splits: Splits,
    relabelling: Relabelling | None,
    candidates: Candidates | None,
) -> Trained:
    """Trains, audits, and goes on with the labels judged: for any further epochs, and then on the held-out rows.

    `splits` have the given labels, and those of `stages` the labels to train on.
    """
    model, token_ids = stages.model, splits.token_ids()
    is_replaced = stages.splits.data.targets != splits.data.targets
    classifier = model.classifier
    classifier.encoder.train_only_tokens(token_ids)
    job, progress = stages.run(start, relabelling.first_visits if relabelling else None, is_replaced)
    audit, past = audit_labels(model, job, examples_of(stages.splits.data), splits.training_rows)
    weight_net, main_epochs = job.reweighter.weight_net, len(progress["epochs"])
    steps_left = stages.steps_left(job, progress)
    del job  # and its flat buffers
    if steps_left > 0:
        progress = stages.train_longer(steps_left, weight_net, past, progress)
    classifier.encoder.accept_all_tokens()

    change, steps = None, 0
    if len(splits.held_out_rows):
        earlier, is_new = model.held_out_change, start.is_new(splits, splits.held_out_rows)
        is_new |= is_replaced[splits.held_out_rows]
        changed_ids = token_ids if earlier is None else np.union1d(token_ids, earlier.token_ids)
        before = copy_weights(classifier, changed_ids)
        if earlier is not None:  # much cheaper than to learn those rows again
            earlier.apply(classifier)
        classifier.encoder.train_only_tokens(token_ids)
        steps = stages.learn_held_out(is_new, weight_net, past, main_epochs)
        classifier.encoder.accept_all_tokens()
        change = WeightChange.since(before, classifier, changed_ids)
    progress = progress | {"held_out_steps": steps, "int8": classifier.encoder.has_int8_gradients()}
    classifier.encoder.int8 = False  # the model is scored as it will be used
    weights = audit.weights
    if relabelling is not None:
        audit, past = relabelling.verdict.of_given_labels(audit, past, is_replaced, relabelling.is_calibrated)
    model.record = start.record_after(splits, model.card.categories, past, change)
    return Trained(
        stages.config,
        splits,
        model,
        audit,
        past,
        weights,
        relabelling,
        candidates,
        stages.ranks.count,
        progress,
    )
