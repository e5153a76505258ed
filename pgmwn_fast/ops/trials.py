"""Runs every kernel, or its reference, on fixed inputs. `verify.py` compares the results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pgmwn_fast.ops._encoder.adamw import CopyingAdamW
from pgmwn_fast.ops._encoder.attention import PackedAttention
from pgmwn_fast.ops._encoder.dropout import draw_noise, seed_generator
from pgmwn_fast.ops._encoder.embeddings import embedding_sum, unit_rows
from pgmwn_fast.ops._encoder.int8 import has_int8, int8_product, int8_reference
from pgmwn_fast.ops._encoder.layers import add_norm, gelu, linear
from pgmwn_fast.ops._encoder.products import few_rows_product, in_panels, product
from pgmwn_fast.ops._encoder.sums import mean_pool, mix_terms, row_dots, sample_sums
from pgmwn_fast.ops._weighting.history import History, judge_rows, record_visits, soft_label_loss
from pgmwn_fast.ops._weighting.weight_net import Average, item_logits, running_mean, standardize
from pgmwn_fast.ops.dispatch import KERNELS, LAYERS, LDAM, NEAREST, OPTIMIZER, ORDER, WEIGHTING
from pgmwn_fast.ops.ldam import weighted_ldam_loss
from pgmwn_fast.ops.nearest import nearest_category_distance
from pgmwn_fast.ops.order import prior_order_loss

# No multiple of a vector or tile width, and more than one tile.
_ROWS, _COLUMNS = 77, 141
_SAMPLES = 5


class Trial:
    """Makes the inputs of one run. Every trial draws the same numbers."""

    def __init__(self, impl: str, device: torch.device, dtype: torch.dtype) -> None:
        self.impl, self.device, self.dtype = impl, device, dtype
        self.fused = impl != "torch"
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        """Draws numbers between -1 and 1, in float32 or better."""
        values = 2 * torch.rand(shape, generator=self._generator, device="cpu") - 1
        return values.to(self.device, torch.promote_types(self.dtype, torch.float32))

    def leaf(self, *shape: int) -> Tensor:
        return self.uniform(*shape).to(self.dtype).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        return (self.uniform(*shape) / 10).requires_grad_()

    def indices(self, below: int) -> Tensor:
        return torch.randint(below, (_ROWS,), generator=self._generator, device="cpu").to(self.device)

    def with_gradients(
        self, value: Tensor, inputs: Sequence[Tensor], create_graph: bool = False
    ) -> list[Tensor]:
        upstream = self.uniform(*value.shape).to(value.dtype)
        return [value, *torch.autograd.grad(value, inputs, upstream, create_graph=create_graph)]


def _ldam(trial: Trial) -> list[Tensor]:
    logits, weight = inputs = trial.leaf(_ROWS, _COLUMNS), trial.leaf(_ROWS)
    losses = weighted_ldam_loss(
        logits, trial.indices(_COLUMNS), trial.uniform(_COLUMNS), weight, reduction="none", impl=trial.impl
    )
    results = trial.with_gradients(losses, inputs, create_graph=True)
    return results + trial.with_gradients(results[1], inputs)  # its second derivative has a kernel too


def _order(trial: Trial) -> list[Tensor]:
    scores = trial.leaf(3, _ROWS)
    loss = prior_order_loss(scores, trial.uniform(3, _ROWS), trial.indices(_ROWS // 2), impl=trial.impl)
    return trial.with_gradients(loss, [scores])


def _nearest(trial: Trial) -> list[Tensor]:
    table = trial.leaf(_ROWS, _COLUMNS)
    distances, _ = nearest_category_distance(table, trial.indices(_ROWS // 2), impl=trial.impl)
    return trial.with_gradients(distances, [table])


def _layers(trial: Trial) -> list[Tensor]:
    states, fused, device = trial.leaf(_ROWS, _COLUMNS), trial.fused, trial.device
    weight, bias = trial.weight(3 * _COLUMNS, _COLUMNS), trial.weight(3 * _COLUMNS)
    positions = torch.arange(_ROWS, device=device)[None] % 19
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_generator(device, 0)
        attention = PackedAttention(positions, states.dtype, 0.1, fused)
        branch = gelu(attention(linear(states, weight, bias, fused)[0], heads=3), fused)
        noise = draw_noise(branch.shape, 0.1, device)
    outputs, _ = add_norm(branch, states, noise, 1 + bias[:_COLUMNS], bias[-_COLUMNS:], 1e-5, fused)
    results = trial.with_gradients(outputs, [states, weight, bias])

    states = states.detach()
    results.append(sample_sums(states, trial.indices(_SAMPLES + 1), _SAMPLES, fused))
    results.append(row_dots(states, states.flip(0), 0, fused))
    if KERNELS[device.type][LAYERS] == "triton":
        return results + _triton_layers(trial, states)
    left, right, added = states.float(), weight.detach(), bias.detach()
    results.append(few_rows_product(left, in_panels(right), added) if fused else product(left, right, added))
    if has_int8(left):
        multiply = int8_product if fused else int8_reference
        results += [multiply(left, right, added), multiply(left.T, left.T)]
    return results


def _triton_layers(trial: Trial, states: Tensor) -> list[Tensor]:
    tables = [trial.weight(rows, _COLUMNS) for rows in (50, 9, 2)]
    embedded = embedding_sum(
        tables, [trial.indices(len(table)) for table in tables], trial.dtype, trial.fused
    )
    owner = trial.indices(_SAMPLES + 1)
    pooled = unit_rows(mean_pool(embedded, owner, _SAMPLES, trial.fused), trial.fused)
    mixed = mix_terms([states, states.flip(0)], owner, trial.uniform(_SAMPLES, 2), trial.fused)
    return [*trial.with_gradients(pooled, tables), mixed]


def _weighting(trial: Trial) -> list[Tensor]:
    """These ops never run in 16 bits."""
    fused, rows = trial.fused, torch.arange(_ROWS, device=trial.device).flip(0)
    kept = torch.stack([trial.indices(_COLUMNS) for _ in range(4)], dim=1)
    history = History(
        trial.uniform(_ROWS).gt(0) * trial.uniform(_ROWS).abs(),
        trial.uniform(_ROWS),
        trial.uniform(_ROWS, 4).abs() / 4,
        kept,
        trial.uniform(_COLUMNS, 2).abs(),
    )
    scores, target, counts = (
        trial.weight(_ROWS, _COLUMNS),
        trial.indices(_SAMPLES),
        trial.uniform(_COLUMNS) + 2,
    )
    judged = judge_rows(history, rows, target, scores.detach(), 20.0, counts, fused)
    distances = record_visits(
        history, rows, target, judged.margins, (judged.top_probabilities, judged.top_categories), fused
    )
    losses = soft_label_loss(scores, 20.0, judged.soft_labels, counts, fused)

    moments, agreement = (
        Average(scores.new_zeros(shape), scores.new_zeros(shape), 0.02, True) for shape in ((2, 3, 1), ())
    )
    scalars = standardize(moments, trial.uniform(3, _ROWS), fused)
    shapes = (32, _COLUMNS + 1), (32, _COLUMNS + 1), (32, 2 * _COLUMNS + 1), (32, 96), (1, 32)
    parameters = [trial.weight(*shape[:rank]) for shape in shapes for rank in (2, 1)]
    logits = item_logits(
        trial.uniform(_ROWS, _COLUMNS), trial.uniform(_ROWS, _COLUMNS), scalars, parameters, fused
    )
    return [
        *judged,
        *history,
        distances,
        moments.total,
        running_mean(agreement, judged.was_visited, fused),
        *trial.with_gradients(losses, [scores]),
        *trial.with_gradients(logits, parameters),
    ]


def _optimizer(trial: Trial) -> list[Tensor]:
    flat = trial.weight(_ROWS * 64)
    copy = torch.zeros_like(flat, dtype=trial.dtype)
    optimizer = CopyingAdamW([{"params": [flat], "lr": flat.new_full((), 0.1)}], 0.01, {flat: copy})
    step = optimizer.kernel_step if trial.fused else optimizer.reference_step
    for _ in range(2):
        flat.grad = trial.uniform(len(flat))
        step()
    return [flat, copy, *optimizer.state[flat].values()]


TRIALS: dict[str, Callable[[Trial], list[Tensor]]] = {
    LDAM: _ldam,
    ORDER: _order,
    NEAREST: _nearest,
    LAYERS: _layers,
    WEIGHTING: _weighting,
    OPTIMIZER: _optimizer,
}
