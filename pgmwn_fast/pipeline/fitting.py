"""Runs PGMWN's Algorithm 1: splits the rows, trains each stage and audits the labels. Every rank does this."""

from dataclasses import replace
from pathlib import Path

import torch

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.splits import Splits
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.methods.audit import audit_labels
from pgmwn_fast.pipeline.finishing import Trained, finish
from pgmwn_fast.pipeline.initial_model import encoder_name, fingerprint, initial_model
from pgmwn_fast.pipeline.result import TrainResult
from pgmwn_fast.pipeline.stages import Stages, examples_of
from pgmwn_fast.pipeline.warm_start import WarmStart
from pgmwn_fast.training.checkpoints import Checkpoints
from pgmwn_fast.training.hardware import choose_device
from pgmwn_fast.training.ranks import ALONE, Ranks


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
        splits = Splits.of(inputs, partition, model.card.categories, model.tokenizer, model.card.max_tokens)
        checkpoints = None
        if checkpoint_folder is not None:
            origin = fingerprint(model, splits.data.tokens)
            checkpoints = Checkpoints(checkpoint_folder, config.checkpoint_seconds, origin, ranks)
        start.place_new_categories(model, splits)
        model.classifier.encoder.train_only_tokens(splits.token_ids())
        job, progress = Stages(config, model, splits, checkpoints, ranks).run(start)
    for optimizer in job.state.optimizers:  # a large catalogue's n-gram model needs the room
        optimizer.state.clear()
    model.classifier.encoder.accept_all_tokens()
    audit = audit_labels(model, job, examples_of(splits.data), splits.training_rows)
    return Trained(config, splits, model, job, start, audit, progress)
