"""Runs the layers of one pass of the packed encoder, each of which records itself on the tape."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers.activations import GELUActivation

from pgmwn_fast.data.packing import TokenBatch
from pgmwn_fast.meta import tape
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.meta.tape.rules import LookupRule
from pgmwn_fast.ops._encoder import layers
from pgmwn_fast.ops._encoder.attention import PackedAttention
from pgmwn_fast.ops._encoder.dropout import draw_noise, dropped
from pgmwn_fast.ops._encoder.embeddings import embedding_sum
from pgmwn_fast.ops._encoder.int8 import Int8Products, int8_factor, int8_product
from pgmwn_fast.ops._encoder.low_precision import low_precision
from pgmwn_fast.ops._encoder.products import few_rows_product, has_few_rows, in_panels, prepared, product
from pgmwn_fast.ops.dispatch import LAYERS, has_layer_kernels, has_triton

# Outside the modules, which could not be copied or pickled with oneDNN's tensors in them.
_prepared_weights = WeakIdKeyDictionary()


def forget_prepared(module: nn.Module) -> None:
    """Drops the prepared copies of weights that will change through a flat buffer, unseen by their version counters."""
    for parameter in module.parameters():
        _prepared_weights.pop(parameter, None)


def _prepared_once(weight: Tensor, prepare: Callable[..., Any], *arguments: object) -> Any:
    """Returns `prepare(weight, *arguments)`, which is kept until the weight changes."""
    version, entry = (weight._version, weight.data_ptr()), _prepared_weights.get(weight)
    if entry is None or entry[0] != version:
        entry = _prepared_weights[weight] = version, {}
    layouts, key = entry[1], (prepare, *arguments)
    if key not in layouts:
        layouts[key] = prepare(weight, *arguments)
    return layouts[key]


class PackedPass:
    def __init__(
        self,
        batch: TokenBatch,
        rows: PackedRows,
        dtype: torch.dtype,
        dropout: float,
        training: bool,
        int8: Int8Products,
    ) -> None:
        """`dtype` is that of the activations."""
        self._rows, self.dtype, self._dropout = rows, dtype, dropout
        like_states = batch.grid.new_empty(len(rows.owner), 0, dtype=dtype)
        # sdpa_kernel(MATH), torch's way to ask for a pass with a second derivative, switches our kernels off too.
        self.fused = has_layer_kernels(like_states) and torch.backends.cuda.flash_sdp_enabled()
        self._has_triton = self.fused and has_triton(LAYERS, like_states)
        self._int8 = int8 if self.fused else Int8Products()
        self._is_inference = not training and not torch.is_grad_enabled()
        self._has_few_rows = self._is_inference and self.fused and has_few_rows(like_states)
        self._copies: dict[Tensor, Tensor] = {}
        self.attention = PackedAttention(batch.grid[1], dtype, dropout, self.fused, batch.max_seqlen)

    def cast_ahead(self, linear_parameters: Iterable[Tensor]) -> None:
        """On a GPU, gets all linear layers' parameters in the activations' dtype at once."""
        if self._has_triton and not self._is_inference:
            parameters = list(linear_parameters)
            self._copies = dict(zip(parameters, low_precision(parameters, self.dtype), strict=True))

    def look_up(self, lookups: Mapping[Tensor, Tensor], dtype: torch.dtype) -> Tensor:
        """Adds up each table's rows at its indices [T]."""
        states = embedding_sum(list(lookups), list(lookups.values()), dtype, self._has_triton)
        rules = [LookupRule(*lookup) for lookup in lookups.items()][
            ::-1
        ]  # last first, like the calls on a tape
        return tape.record(states, [], rules, self._rows)

    def embed(self, lookups: Mapping[Tensor, Tensor], norm: nn.LayerNorm) -> Tensor:
        """Adds up the look-ups, and applies `norm` and dropout."""
        if self._has_triton:
            return self.dropped(self.add_norm(self.look_up(lookups, self.dtype), None, norm, drops=False))
        return self.dropped(self.layer_norm(self.look_up(lookups, norm.weight.dtype), norm).to(self.dtype))

    def layer_norm(self, states: Tensor, norm: nn.LayerNorm) -> Tensor:
        return tape.layer_norm(states, norm, self._rows)

    def dropped(self, states: Tensor) -> Tensor:
        return dropped(states, draw_noise(states.shape, self._dropout, states.device))

    def activate(self, inputs: Tensor, activation: nn.Module) -> Tensor:
        return layers.gelu(inputs, self.fused) if type(activation) is GELUActivation else activation(inputs)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs, and the inputs for a residual connection around this layer to use."""
        if self._is_inference:
            return self._inference_product(inputs, weight, bias), inputs
        copies = (self._copies[weight], self._copies[bias]) if self._copies else None
        outputs, residual = layers.linear(inputs, weight, bias, self.fused, copies, self._int8)
        rules = tape.linear_rules(inputs, weight, bias, self._int8.weight_gradients)
        return tape.record(outputs, tape.nodes_of(inputs), rules, self._rows), residual

    def _inference_product(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self._int8.passes:
            return int8_product(inputs, _prepared_once(weight, int8_factor), bias)
        if self._has_few_rows:
            return few_rows_product(inputs, _prepared_once(weight, in_panels), bias)
        bias = _prepared_once(bias, prepared, inputs.dtype) if self._has_triton else bias
        return product(inputs, _prepared_once(weight, prepared, inputs.dtype), bias)

    def add_norm(
        self, branch: Tensor, residual: Tensor | None, norm: nn.LayerNorm, drops: bool = True
    ) -> Tensor:
        noise = draw_noise(branch.shape, self._dropout * drops, branch.device)
        outputs, normalized = layers.add_norm(
            branch, residual, noise, norm.weight, norm.bias, norm.eps, self.fused
        )
        if self._is_inference:
            return outputs
        rules = tape.affine_rules(norm.weight, norm.bias, norm.normalized_shape, normalized)
        return tape.record(outputs, tape.nodes_of(branch, residual), rules, self._rows)
