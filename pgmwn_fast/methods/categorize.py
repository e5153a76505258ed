"""Stage 2 of PGMWN as a job for the loop, on titles or on pairs: its batches, its meta batches and its step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgmwn_fast.data.tokens import Tokens
from pgmwn_fast.meta import PaperWeightNet, PriorWeightNet, Reweighter, WeightPerturbation
from pgmwn_fast.meta.fixed_weights import SuperLossWeights, UniformWeights
from pgmwn_fast.meta.parts import SplitBatch
from pgmwn_fast.meta.weight_nets import xavier_linear
from pgmwn_fast.methods.objective import Batch, Objective
from pgmwn_fast.methods.recipes import Recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import LinearHead, MlpHead
from pgmwn_fast.training.averaging import SwaSchedule, WeightAverage
from pgmwn_fast.training.job import Job, StepInputs, StepOptions
from pgmwn_fast.training.optimizers import flat_optimizer, rate_share, set_rate
from pgmwn_fast.training.ranks import ALONE, Ranks
from pgmwn_fast.training.state import TrainingState

_AWP_START = 0.1  # of the steps
_SWA_CYCLES_PER_EPOCH = 4
_RETRAINING_FACTOR = 10  # on the learning rate: a new layer has one epoch to catch up


class Examples(NamedTuple):
    tokens: Tokens
    targets: np.ndarray
    is_reviewed: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Examples":
        is_reviewed = None if self.is_reviewed is None else self.is_reviewed[rows]
        return Examples(self.tokens.select(rows), self.targets[rows], is_reviewed)


def meta_chances(targets: np.ndarray, margins: np.ndarray | None) -> np.ndarray:
    """Returns each row's chance of being drawn for a meta batch.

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


def _draw(cumulative_chances: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draws rows by their chances. Unlike `Generator.choice`, it does not pass over all rows at every step."""
    return np.searchsorted(cumulative_chances, generator.random(count) * cumulative_chances[-1], side="right")


def _weight_net(recipe: Recipe, width: int) -> nn.Module:
    if recipe.weighting == "uniform":
        return UniformWeights()
    if recipe.weighting == "superloss":
        return SuperLossWeights()
    if recipe.weighting == "paper":
        return PaperWeightNet(width, priors=recipe.priors)
    return PriorWeightNet(width, priors=recipe.priors, anchored=recipe.use_history)


def _model_optimizer(model: Classifier, recipe: Recipe) -> torch.optim.Optimizer:
    words = model.encoder.word_table()
    layers = [parameter for parameter in model.encoder.parameters() if parameter is not words]
    groups: list[tuple[Sequence[Tensor], float]] = [
        (layers, recipe.encoder_rate),
        ([words], recipe.word_rate),
        (list(model.head.parameters()), recipe.head_rate),
    ]
    return flat_optimizer(recipe.optimizer, groups, model.precision)


class CategorizeJob(Job):
    name = "training"

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        recipe: Recipe,
        options: StepOptions,
        trusted: Examples | None = None,
        ranks: Ranks = ALONE,
        keeps_names: bool = False,
    ) -> None:
        """Meta batches come from `trusted`, or else from `examples`. With `keeps_names`, the head has them encoded."""
        self._examples, self._meta_examples = examples, trusted or examples
        self.recipe = recipe
        device, dtype = model.device, model.head.names.dtype
        model.encoder.check_pooling()
        packer = model.packer(examples.tokens, self._meta_examples.tokens)
        super().__init__(len(examples.targets), options, device, packer, ranks)
        self._meta_pool = (-1, np.arange(0.0))

        class_counts = torch.from_numpy(np.bincount(examples.targets, minlength=len(names)))
        model.encoder.dropout = recipe.dropout
        if not keeps_names:
            model.encode_names(names)
        model.head.shift.copy_(-recipe.prior_shift * class_counts.log())
        live_names = None
        if recipe.live_categories:
            packed = model.packer(names).binned().pack(names)
            live_names = packed._replace(max_seqlen=packed.grid.shape[2]).to(device)
        is_reviewed = None if examples.is_reviewed is None else torch.from_numpy(examples.is_reviewed)
        self.objective = Objective(recipe, model.head, class_counts, live_names, is_reviewed).to(
            device, dtype
        )
        weight_net = _weight_net(recipe, model.encoder.width).to(device, dtype)
        optimizers = [_model_optimizer(model, recipe)]
        net_parameters = list(weight_net.parameters())
        if net_parameters:
            optimizers.append(flat_optimizer("adam", [(net_parameters, recipe.weight_net_rate)]))
        is_exact = recipe.exact_meta or recipe.meta_every == 1 or trusted is not None
        self.reweighter = Reweighter(
            model,
            optimizers[0],
            self.objective.training_losses,
            weight_net,
            *optimizers[1:],
            meta_loss_fn=self.objective.meta_losses,
            meta_strength=recipe.meta_strength and recipe.meta_strength * recipe.meta_every,
            priors_every_step=True,
            features_fn=self.objective.remember,
            repeated_loss_fn=self.objective.repeated_losses,
            scaler=torch.amp.GradScaler(device.type, enabled=model.precision == torch.float16),
            meta_parameters=None if is_exact else model.last_parameters(),
        )
        modules = [model, weight_net, self.objective, self.reweighter.mean_square]
        if recipe.ema or recipe.swa:
            self.average = WeightAverage(optimizers[0])
            modules.append(self.average)
        self._perturbation = WeightPerturbation(
            recipe.awp, recipe.awp_epsilon, self.objective.repeated_losses
        )
        self.state = TrainingState(modules, optimizers, self.reweighter.scaler)

    def meta_rows(self, step: int) -> np.ndarray:
        generator, targets = self.random("meta", step), self._meta_examples.targets
        if not self.recipe.use_history:
            return generator.integers(len(targets), size=self.batch_size)
        epoch = step // self.steps_per_epoch
        if self._meta_pool[0] != epoch:
            is_judged = epoch > 0 and self._meta_examples is self._examples
            margins = self.objective.history.epoch_margins.cpu().numpy() if is_judged else None
            if margins is not None and self._examples.is_reviewed is not None:
                margins = np.where(self._examples.is_reviewed, np.inf, margins)
            self._meta_pool = epoch, np.cumsum(meta_chances(targets, margins))
        return _draw(self._meta_pool[1], self.batch_size, generator)

    def _swa(self, steps: int) -> SwaSchedule:
        cycle = max(min(self.steps_per_epoch, steps // 2) // _SWA_CYCLES_PER_EPOCH, 1)
        return SwaSchedule(steps, cycle, self.recipe.swa == "cyclical")

    def share_in_average(self, step: int, steps: int) -> float:
        return self._swa(steps).share_after(step) if self.recipe.swa else 1 - self.recipe.ema

    def prepare(self, step: int, steps: int) -> StepInputs:
        share = rate_share(step, steps, self.recipe.warmup_share)
        swa = self._swa(steps)
        if self.recipe.swa and step >= swa.start:
            share = rate_share(swa.start, steps, self.recipe.warmup_share) * swa.rate_factor(step)
        for optimizer in self.state.optimizers:
            set_rate(optimizer, share)
        if step % self.steps_per_epoch == 0:
            self.objective.history.start_epoch()
        drawn = [(self._examples, self.batch_rows(step))]
        if self.recipe.meta_every and step % self.recipe.meta_every == 0:
            drawn.append((self._meta_examples, self.meta_rows(step)))
        titles = [examples.tokens.select(rows) for examples, rows in drawn]
        if self.recipe.token_dropout:
            titles[0] = titles[0].thinned(self.recipe.token_dropout, self.random("tokens", step))
        targets_and_rows = np.array([[examples.targets[rows], rows] for examples, rows in drawn])
        grids = self.pack(*(tokens.select(part) for tokens in titles for part in self.parts))
        perturbs_weights = self.recipe.awp > 0 and step >= _AWP_START * steps
        return StepInputs([torch.from_numpy(targets_and_rows), *grids], perturbs_weights)

    def batches(self, inputs: StepInputs) -> list[SplitBatch]:
        """Returns the training batch, then the meta batch if the step has one."""
        targets_and_rows, grids = inputs.tensors[0], iter(inputs.tensors[1:])
        return [
            self.split(
                Batch(self.token_batch(next(grids), part.stop - part.start), target[part], rows[part], number)
                for number, part in enumerate(self.parts)
            )
            for target, rows in targets_and_rows
        ]

    def step(self, inputs: StepInputs) -> Tensor:
        perturbation = self._perturbation if inputs.perturbs_weights else None
        result = self.reweighter.step(*self.batches(inputs), perturbation=perturbation)
        return (
            result.losses[:, 0].add(result.weights, alpha=0).mean()
        )  # a weight that is not finite shows here too


class RetrainJob(CategorizeJob):
    """The second stage of cRT (Kang et al. 2020): a new last layer, on batches with all categories equally likely."""

    name = "retraining the classifier"

    def __init__(
        self,
        model: Classifier,
        examples: Examples,
        names: Tokens,
        recipe: Recipe,
        options: StepOptions,
        ranks: Ranks = ALONE,
    ) -> None:
        assert isinstance(model.head, MlpHead | LinearHead)
        model.requires_grad_(False)
        model.head.last = xavier_linear(model.encoder.width, len(names)).to(model.head.names)
        recipe = replace(recipe, head_rate=_RETRAINING_FACTOR * recipe.head_rate)
        super().__init__(model, examples, names, recipe, options, ranks=ranks)
        self._cumulative_chances = np.cumsum(1 / np.bincount(examples.targets)[examples.targets])

    def batch_rows(self, step: int) -> np.ndarray:
        return _draw(self._cumulative_chances, self.batch_size, self.random("rows", step))
