"""Stage 2 of PGMWN as a job for the loop: its batches, its meta batches and its step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgmwn_fast.data.packing import Packer, TokenBatch
from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta import PaperWeightNet, PriorWeightNet, Reweighter
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.settings import Settings
from pgmwn_fast.tasks.objective import Batch, Objective
from pgmwn_fast.training.loop import Job
from pgmwn_fast.training.optimizers import flat_optimizer, rate_share, set_rate
from pgmwn_fast.training.state import TrainingState

_WEIGHT_NETS = {"prior": PriorWeightNet, "paper": PaperWeightNet}


class Examples(NamedTuple):
    tokens: Tokens
    targets: np.ndarray

    def select(self, rows: np.ndarray) -> "Examples":
        return Examples(self.tokens.select(rows), self.targets[rows])


def meta_chances(targets: np.ndarray, margins: np.ndarray | None) -> np.ndarray:
    """Each row's chance of being drawn for a meta batch.

    A category is drawn in proportion to the square root of its size. Given `margins`, only its better half is used.
    """
    sizes = np.bincount(targets)
    is_eligible = np.ones(len(targets), dtype=bool)
    if margins is not None:
        order = np.lexsort((-margins, targets))
        rank = np.arange(len(targets)) - (np.cumsum(sizes) - sizes)[targets[order]]
        is_eligible[order] = 2 * rank < sizes[targets[order]]
    chances = is_eligible * np.sqrt(sizes[targets]) / np.bincount(targets, is_eligible)[targets]
    return chances / chances.sum()


class CategorizeJob(Job):
    name = "training"

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        settings: Settings,
        trusted: Examples | None = None,
    ) -> None:
        """Meta batches come from `trusted`, or else from `examples`."""
        self._examples, self._meta_examples = examples, trusted or examples
        self.recipe = recipe = settings.recipe
        device, dtype, is_packed = model.device, model.head.names.dtype, model.encoder.is_packed
        packer = Packer.fitting([examples.tokens, self._meta_examples.tokens], is_packed)
        super().__init__(
            len(examples.targets), settings.batch_size, settings.seed, device, packer, settings.cuda_graphs
        )
        if self.use_graphs:
            self.line_counts = packer.line_counts(examples.tokens, self.batch_size)
        self._meta_pool = (-1, np.arange(0.0))

        class_counts = torch.from_numpy(np.bincount(examples.targets, minlength=len(names)))
        model.encoder.dropout = recipe.dropout
        model.encode_names(names)
        model.head.shift.copy_(-recipe.prior_shift * class_counts.log())
        live_names = (
            Packer.fitting([names], is_packed).pack(names).to(device) if recipe.live_categories else None
        )
        self.objective = Objective(settings, class_counts, live_names).to(device, dtype)
        weight_net = _WEIGHT_NETS[recipe.weight_net](model.encoder.width).to(device, dtype)
        self.reweighter = Reweighter(
            model,
            flat_optimizer(
                recipe.optimizer, [(model.encoder, recipe.encoder_rate), (model.head, recipe.head_rate)]
            ),
            self.objective.training_losses,
            weight_net,
            flat_optimizer("adam", [(weight_net, recipe.weight_net_rate)]),
            meta_loss_fn=self.objective.meta_losses,
            meta_strength=recipe.meta_strength,
            scaler=torch.amp.GradScaler(device.type, enabled=model.precision == torch.float16),
        )
        self.state = TrainingState(
            [model, weight_net, self.objective, self.reweighter.mean_square],
            [self.reweighter.optimizer, self.reweighter.weight_optimizer],
            self.reweighter.scaler,
        )

    def meta_rows(self, step: int) -> np.ndarray:
        generator, targets = self.random("meta", step), self._meta_examples.targets
        if not self.recipe.use_history:
            return generator.integers(len(targets), size=self.batch_size)
        epoch = step // self.steps_per_epoch
        if self._meta_pool[0] != epoch:
            is_judged = epoch > 0 and self._meta_examples is self._examples
            margins = self.objective.history.mean_margins().cpu().numpy() if is_judged else None
            self._meta_pool = epoch, np.cumsum(meta_chances(targets, margins))
        cumulative = self._meta_pool[1]
        return np.searchsorted(cumulative, generator.random(self.batch_size) * cumulative[-1], side="right")

    def prepare(self, step: int, steps: int) -> list[Tensor]:
        for optimizer in self.state.optimizers:
            set_rate(optimizer, rate_share(step, steps, self.recipe.warmup_share))
        drawn = [(self._examples, self.batch_rows(step))]
        if step % self.recipe.meta_every == 0:
            drawn.append((self._meta_examples, self.meta_rows(step)))
        packed = self.pack(*(examples.tokens.select(rows) for examples, rows in drawn))
        targets_and_rows = np.array([[examples.targets[rows], rows] for examples, rows in drawn])
        return [torch.from_numpy(targets_and_rows), *(batch.grid for batch in packed)]

    def batches(self, inputs: Sequence[Tensor]) -> list[Batch]:
        """The training batch, then the meta batch if the step has one."""
        pairs = zip(inputs[0], inputs[1:], strict=True)
        return [Batch(TokenBatch(grid, self.batch_size), *target_and_rows) for target_and_rows, grid in pairs]

    def step(self, inputs: Sequence[Tensor]) -> Tensor:
        result = self.reweighter.step(*self.batches(inputs))
        return (result.losses[:, 0] + 0 * result.weights).mean()  # a weight that is not finite shows here too
