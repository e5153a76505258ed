"""The meta step: Eq. 19-21 of PGMWN, which are also those of Meta-Weight-Net."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pgmwn_fast.meta.batch_gradients import BatchGradients
from pgmwn_fast.meta.direction import Direction, flat_meta_direction, meta_direction
from pgmwn_fast.meta.optimizer_link import OptimizerLink, SharedOptimizerLink
from pgmwn_fast.meta.parts import ForwardBackward, SplitBatch
from pgmwn_fast.meta.perturbation import WeightPerturbation
from pgmwn_fast.meta.tape.recorders import StockRecorder, record_own_tape
from pgmwn_fast.meta.tape.rules import Factored
from pgmwn_fast.meta.tape.stacked import stacks_layers
from pgmwn_fast.meta.weight_nets import LossWeightNet, NoiseWeightNet, RunningMean, Weighting

LossFunction = Callable[[Any, Any], Any]


class StepResult(NamedTuple):
    losses: Tensor
    """[N, K], before the update."""
    weights: Tensor
    """[N], as the update used them."""
    features: Any
    """What the weight net read."""
    meta_loss: Tensor | None
    """None with no meta batch, or one in parts."""
    coefficients: Tensor
    """[N, K]: what each loss term was multiplied by."""


class Reweighter:
    """Trains `model` on per-sample weights, and trains the weights to lower the loss on a meta batch.

    Args:
        model: any module.
        optimizer: takes the real step. The virtual step is plain SGD at its groups' current learning rates.
        loss_fn: `loss_fn(model, batch)` returns one loss per sample, [N] or [N, K] for K terms, or the pair
            `(losses, features)`. Put any autocast inside it.
        weight_net: maps `features` (by default the detached losses, [N, K]) to weights of the losses' size, or
            to a `Weighting`. The default is a `NoiseWeightNet`.
        weight_optimizer: for the weight net. The default is Adam at 1e-3.
        meta_loss_fn: the loss on the meta batch, which is averaged. The default is `loss_fn`.
        meta_strength: if set, the meta-gradient by the weights is divided by its running RMS and multiplied by
            this number over N, so that its pull does not depend on the learning rate.
        priors_every_step: a step with no meta batch still trains the weight net, on its penalty alone.
        scaler: a `torch.amp.GradScaler`, for float16.
        tape: False sends every parameter through the general path.
        features_fn: turns what `loss_fn` gave for the whole batch into the weight net's input, once a step. State
            that spans the parts of a `SplitBatch` changes here, and not in `loss_fn`.
        repeated_loss_fn: for further passes over a micro-batch, if `loss_fn` must not see one twice.
        meta_parameters: makes the meta step approximate and much cheaper, as in FaMUS (Xu et al. 2021). The
            meta-gradient comes from these parameters alone, such as the last layers, and with no virtual step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss_fn: LossFunction,
        weight_net: nn.Module | None = None,
        weight_optimizer: Optimizer | None = None,
        *,
        meta_loss_fn: LossFunction | None = None,
        meta_strength: float | None = None,
        priors_every_step: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        tape: bool = True,
        features_fn: Callable[[Any], Any] = lambda features: features,
        repeated_loss_fn: LossFunction | None = None,
        meta_parameters: Iterable[Tensor] | None = None,
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ValueError(
                f"{type(model).__name__} does not synchronise meta-gradients: pass the bare model"
            )
        self.model, self.optimizer = model, optimizer
        self._loss_fn, self._meta_loss_fn = loss_fn, meta_loss_fn or loss_fn
        self._features_fn, self._repeated_loss_fn = features_fn, repeated_loss_fn
        self._meta_parameters = None if meta_parameters is None else set(meta_parameters)
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)
        has_own_tape = getattr(model, "records_own_tape", False)
        self._link = (OptimizerLink if has_own_tape else SharedOptimizerLink)(model, optimizer, self.scaler)
        self._device = device = self._link.trained_groups()[0][0][0].device
        is_double = any(parameter.dtype == torch.float64 for parameter in self._link.parameters)
        self._dtype = dtype = torch.float64 if is_double else torch.float32
        self.weight_net = NoiseWeightNet().to(device, dtype) if weight_net is None else weight_net
        self._has_defaults = weight_net is None and weight_optimizer is None
        self._net_parameters = [p for p in self.weight_net.parameters() if p.requires_grad]
        if weight_optimizer is None and self._net_parameters:
            weight_optimizer = torch.optim.Adam(self._net_parameters, lr=1e-3)
        self.weight_optimizer = weight_optimizer
        self.mean_square = RunningMean().to(device, dtype)
        """Of the meta-gradient, for `meta_strength`."""
        self._meta_strength, self._priors_every_step = meta_strength, priors_every_step
        self._one = torch.ones((), device=device, dtype=dtype)
        self._stock = None if has_own_tape else StockRecorder(model, tape, device)
        self._record = self._stock or record_own_tape

    def step(
        self, batch: Any, meta_batch: Any = None, *, perturbation: WeightPerturbation | None = None
    ) -> StepResult:
        """Updates the model once. With a `meta_batch`, the weight net is updated first.

        With a `perturbation`, the update takes its gradient from a second pass at perturbed model weights, and its
        sample weights from the first.
        """
        self._refuse_autocast()
        with self._link.updating(), self._one_step():
            if meta_batch is None:
                result = self._plain_step(batch)
            elif self._meta_parameters is None:
                result = self._meta_step(batch, meta_batch)
            else:
                result = self._approximate_meta_step(batch, meta_batch, self._meta_parameters)
            if perturbation is not None:
                self._perturbed_pass(batch, result.coefficients, perturbation)
        if isinstance(self.weight_net, NoiseWeightNet) and result.meta_loss is not None:
            self.weight_net.observe(result.losses, result.meta_loss)
        return result

    def scores(self, batch: Any, meta_batch: Any) -> Tensor:
        """Returns [N]: each sample's gradient dotted with that of the mean meta loss, at the current weights.

        A sample with a positive score lowers the meta loss when it is trained on. The gradients are by all that the
        optimizer trains. No weight, gradient, running statistic or random state changes.
        """
        self._refuse_autocast()
        parameters, scale = [p for group, _ in self._trained_groups() for p in group], self._loss_scale()
        gpus, buffers = [self._device] if self._device.type == "cuda" else [], list(self.model.buffers())
        with torch.random.fork_rng(gpus), torch.enable_grad(), _replaced({}, buffers), self._one_step():
            gradients = BatchGradients(self._passes(batch), self._record, parameters, scale)
            with _replaced({}, buffers):
                _, direction = self._direction(
                    SplitBatch.of(meta_batch), gradients, parameters, self._one * scale
                )
            return gradients.dots(direction).sum(1) / scale / scale

    def _one_step(self) -> AbstractContextManager[None]:
        return self._stock.one_step() if self._stock else nullcontext()

    def _refuse_autocast(self) -> None:
        if torch.is_autocast_enabled(self._device.type):
            raise ValueError("Reweighter runs backward passes too: move the autocast block into loss_fn")

    def state_dict(self) -> dict[str, Any]:
        """Returns all that a checkpoint needs besides the model and its optimizer."""
        return {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state from release 0.2, whose default weight net was a `LossWeightNet`, brings that net back."""
        if self._has_defaults and "layers.0.weight" in state["weight_net"]:
            self.weight_net = LossWeightNet().to(self._device, self._dtype)
            self._net_parameters = list(self.weight_net.parameters())
            self.weight_optimizer = torch.optim.Adam(self._net_parameters)
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {
            name: getattr(self, name) for name in ("weight_net", "weight_optimizer", "scaler", "mean_square")
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _plain_step(self, batch: Any) -> StepResult:
        passes = self._passes(batch)
        losses, features = passes.run()
        features = self._features_fn(features)
        with torch.set_grad_enabled(self._priors_every_step):
            weighting = self._weigh(features, losses)
        if weighting.penalty is not None and self._priors_every_step:
            self._descend(weighting.penalty)
        coefficients = weighting.coefficients.detach()
        self._backward(passes, coefficients, [p for group, _ in self._trained_groups() for p in group])
        return StepResult(losses, weighting.weights.detach(), features, None, coefficients)

    def _perturbed_pass(self, batch: Any, coefficients: Tensor, perturbation: WeightPerturbation) -> None:
        used = [p for p in self._link.parameters if p.grad is not None]
        moved = {p: perturbation.overwrite(self._link.gradient_of(p), p) for p in used}
        if not SplitBatch.of(batch).is_whole:  # its gradients arrive while these weights are still in use
            moved = {parameter: weights.clone() for parameter, weights in moved.items()}
        with _replaced(moved, list(self.model.buffers())):
            self._backward(self._passes(batch, perturbation.loss_fn), coefficients, used)

    def _backward(self, passes: ForwardBackward, coefficients: Tensor, parameters: Sequence[Tensor]) -> None:
        out = {parameter: self._link.gradient_of(parameter) for parameter in parameters}
        self._link.publish(passes.backward(self.scaler.scale(coefficients / len(coefficients)), out))

    def _meta_step(self, batch: Any, meta_batch: Any) -> StepResult:
        groups = self._trained_groups()
        parameters = [parameter for group, _ in groups for parameter in group]
        scale = self._loss_scale()
        gradients = BatchGradients(self._passes(batch), self._record, parameters, scale)
        losses, features = gradients.losses, self._features_fn(gradients.features)
        weighting = self._weigh(features, losses)

        # Eq. 19. The virtual weights take the place of the gradient that they are made from.
        virtual = {parameter: self._link.gradient_of(parameter) for parameter in parameters}
        gradients.weighted_grad(weighting.coefficients.detach() / len(losses), virtual)
        with torch.no_grad():
            for group, rate in groups:
                torch._foreach_mul_([virtual[parameter] for parameter in group], rate / -scale)
            torch._foreach_add_(list(virtual.values()), parameters)

        meta_loss = self._learn_weights(weighting, gradients, meta_batch, groups, virtual)

        # Eq. 21, from the same tape.
        with torch.no_grad():
            weighting = self._weigh(features, losses)
        self._link.publish(gradients.weighted_grad(weighting.coefficients / len(losses), virtual))
        return StepResult(losses, weighting.weights, features, meta_loss, weighting.coefficients)

    def _approximate_meta_step(self, batch: Any, meta_batch: Any, chosen: set[Tensor]) -> StepResult:
        all_groups, passes = self._trained_groups(), self._passes(batch)
        groups = [([p for p in group if p in chosen], rate) for group, rate in all_groups]
        parameters = [parameter for group, _ in groups for parameter in group]
        if not parameters:
            raise ValueError("the optimizer trains none of meta_parameters")
        gradients = BatchGradients(passes, self._record, parameters, self._loss_scale(), keep_graph=True)
        losses, features = gradients.losses, self._features_fn(gradients.features)
        meta_loss = self._learn_weights(self._weigh(features, losses), gradients, meta_batch, groups, {})
        del gradients
        with torch.no_grad():
            weighting = self._weigh(features, losses)
        self._backward(passes, weighting.coefficients, [p for group, _ in all_groups for p in group])
        return StepResult(losses, weighting.weights, features, meta_loss, weighting.coefficients)

    def _loss_scale(self) -> Tensor | float:
        return self.scaler.scale(self._one) if self.scaler.is_enabled() else 1.0

    def _learn_weights(
        self,
        weighting: Weighting,
        gradients: BatchGradients,
        meta_batch: Any,
        groups: Sequence[tuple[list[Tensor], Any]],
        virtual: Mapping[Tensor, Tensor],
    ) -> Tensor | None:
        """Updates the weight net, and returns the meta loss at the `virtual` weights.

        Eq. 20: dL_meta/dc[i, k] = -(rate / N) * <g_meta(virtual weights), g[i, k]>.
        """
        parameters, scale = [parameter for group, _ in groups for parameter in group], self._loss_scale()
        unused = set() if self._meta_parameters is None else set(self._link.parameters) - set(parameters)
        with _replaced(virtual, list(self.model.buffers())), _frozen(unused):
            meta_loss, direction = self._direction(
                SplitBatch.of(meta_batch), gradients, parameters, self._one * scale
            )
        rate = _fold_rates(direction, groups)
        dots = gradients.dots(direction)
        self._update_weight_net(weighting, dots * (rate / (-scale * scale * len(dots))))
        return meta_loss

    def _direction(
        self, batch: SplitBatch, gradients: BatchGradients, parameters: Sequence[Tensor], seed: Tensor
    ) -> tuple[Tensor | None, Direction]:
        has_own_tape = self._stock is None
        passes = self._passes(batch, self._meta_loss_fn)
        if not batch.is_whole:
            return None, flat_meta_direction(passes, batch.size, parameters, seed)
        if has_own_tape and stacks_layers(self._device):
            losses, _ = passes.run()
            return losses.mean(), flat_meta_direction(passes, len(losses), parameters, seed)
        forward = partial(self._meta_loss, batch.parts[0].batch)
        return meta_direction(forward, parameters, gradients.factorable_weights(), seed, has_own_tape)

    def _passes(self, batch: Any, loss_fn: LossFunction | None = None) -> ForwardBackward:
        first, again = (partial(self._losses, function) for function in (loss_fn, self._repeated_loss_fn))
        return ForwardBackward(SplitBatch.of(batch), self._device, first, again)

    def _trained_groups(self) -> list[tuple[list[Tensor], Any]]:
        groups = self._link.trained_groups()
        return [(group, rate.to(self._dtype) if isinstance(rate, Tensor) else rate) for group, rate in groups]

    def _losses(self, loss_fn: LossFunction | None, batch: Any) -> tuple[Tensor, Any]:
        output = (loss_fn or self._loss_fn)(self.model, batch)
        losses = output[0] if isinstance(output, tuple) else output
        if losses.dim() not in (1, 2) or not losses.numel():
            raise ValueError(
                f"loss_fn must return one loss per sample, [N] or [N, K], not {list(losses.shape)}: "
                'use reduction="none"'
            )
        if not losses.requires_grad:
            raise ValueError("the losses do not depend on any parameter: is the step inside torch.no_grad()?")
        losses = losses.reshape(len(losses), -1)
        return losses, output[1] if isinstance(output, tuple) else losses.detach().to(self._dtype)

    def _meta_loss(self, batch: Any) -> Tensor:
        with self._stock.at_its_quickest() if self._stock else nullcontext():
            output = self._meta_loss_fn(self.model, batch)
        return (output[0] if isinstance(output, tuple) else output).mean()

    def _weigh(self, features: Any, losses: Tensor) -> Weighting:
        output = self.weight_net(features)
        weighting = output if isinstance(output, Weighting) else Weighting(output.squeeze(-1), output)
        coefficients = weighting.coefficients
        if coefficients.shape not in (losses.shape, losses.shape[:1], (len(losses), 1)):
            raise ValueError(
                f"the weight net returned {list(coefficients.shape)} for losses of {list(losses.shape)}"
            )
        return weighting._replace(coefficients=coefficients.reshape(len(losses), -1).expand_as(losses))

    def _update_weight_net(self, weighting: Weighting, meta_gradient: Tensor) -> None:
        if self._meta_strength is not None:
            size = self.mean_square(meta_gradient.square()).sqrt()
            size = size.clamp_min(torch.finfo(size.dtype).tiny) * len(meta_gradient)
            meta_gradient = meta_gradient / size * self._meta_strength
        objective = (weighting.coefficients * meta_gradient).sum()
        self._descend(objective if weighting.penalty is None else objective + weighting.penalty)

    def _descend(self, objective: Tensor) -> None:
        if self.weight_optimizer is None:
            raise ValueError("the weight net has nothing to learn: call step() without a meta batch")
        self.weight_optimizer.zero_grad(set_to_none=False)
        # `backward` would add to each gradient in a launch of its own.
        gradients = torch.autograd.grad(self.scaler.scale(objective), self._net_parameters, allow_unused=True)
        targets, values = [], []
        for parameter, gradient in zip(self._net_parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(gradient if gradient.is_sparse else parameter)
            targets.append(parameter.grad)
            values.append(gradient)
        if targets:
            torch._foreach_add_(targets, values)
        self.scaler.step(self.weight_optimizer)


def _fold_rates(direction: Direction, groups: Sequence[tuple[list[Tensor], Any]]) -> Any:
    """Scales `direction` by each group's share of the summed rate, and returns that sum.

    The rates themselves would push the direction below float16's range.
    """
    if len(groups) == 1:
        return groups[0][1]
    total = sum(rate for _, rate in groups) + 1e-30
    for group, rate in groups:
        moves = {parameter: direction[parameter] for parameter in group if parameter in direction}
        if moves:
            parts = [move.gradients if isinstance(move, Factored) else move for move in moves.values()]
            for (parameter, move), part in zip(
                moves.items(), torch._foreach_mul(parts, rate / total), strict=True
            ):
                direction[parameter] = move._replace(gradients=part) if isinstance(move, Factored) else part
    return total


@contextmanager
def _frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keeps a forward pass from saving activations for gradients that nobody will ask for."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def _replaced(values: Mapping[Any, Tensor], buffers: Sequence[Tensor]) -> Iterator[None]:
    """Runs the model at other weights, and keeps that pass out of its running statistics.

    Swapping storage, unlike swapping attributes, also reaches tied weights and parameters held by a closure.
    """
    values = {**values, **{buffer: buffer.clone() for buffer in buffers}}
    originals = [tensor.data for tensor in values]
    try:
        for tensor, value in values.items():
            tensor.data = value
        torch.clear_autocast_cache()  # its casts are of the other weights
        yield
    finally:
        torch.clear_autocast_cache()
        for tensor, original in zip(values, originals, strict=True):
            tensor.data = original
