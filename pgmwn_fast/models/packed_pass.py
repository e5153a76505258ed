"""One pass of the packed encoder: its layers, each of which records itself on the tape."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pgmwn_fast.meta import tape
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.ops._encoder import layers
from pgmwn_fast.ops._encoder.attention import TitleAttention
from pgmwn_fast.ops._encoder.dropout import draw_noise
from pgmwn_fast.ops._encoder.products import few_rows_product, has_few_rows, in_panels, prepared, product
from pgmwn_fast.ops.dispatch import has_layer_kernels

# Outside the modules, which could not be copied or pickled with oneDNN's tensors in them.
_prepared_weights = WeakIdKeyDictionary()


def forget_prepared(module: nn.Module) -> None:
    """For weights that change through a flat buffer, which their own version counters do not see."""
    for parameter in module.parameters():
        _prepared_weights.pop(parameter, None)


def _prepared_once(weight: Tensor, dtype: torch.dtype, for_few_rows: bool) -> Tensor:
    key, entry = (weight._version, weight.data_ptr(), dtype), _prepared_weights.get(weight)
    if entry is None or entry[0] != key:
        entry = _prepared_weights[weight] = key, {}
    if for_few_rows not in (layouts := entry[1]):
        layouts[for_few_rows] = in_panels(weight) if for_few_rows else prepared(weight, dtype)
    return layouts[for_few_rows]


class PackedPass:
    def __init__(
        self, states: Tensor, positions: Tensor, rows: PackedRows, dropout: float, training: bool
    ) -> None:
        self._rows, self._dropout = rows, dropout
        # sdpa_kernel(MATH), torch's way to ask for a pass with a second derivative, switches our kernels off too.
        self.fused = has_layer_kernels(states) and torch.backends.cuda.flash_sdp_enabled()
        self._is_inference = not training and not torch.is_grad_enabled()
        self._has_few_rows = self._is_inference and self.fused and has_few_rows(states)
        self.attention = TitleAttention(positions, states.dtype, dropout, self.fused)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self._is_inference:
            multiply = few_rows_product if self._has_few_rows else product
            return multiply(inputs, _prepared_once(weight, inputs.dtype, self._has_few_rows), bias)
        outputs = layers.linear(inputs, weight, bias, self.fused)
        return tape.record(
            outputs, tape.nodes_of(inputs), tape.linear_rules(inputs, weight, bias), self._rows
        )

    def add_norm(self, branch: Tensor, residual: Tensor, norm: nn.LayerNorm, drops: bool = True) -> Tensor:
        noise = draw_noise(branch.shape, self._dropout * drops, branch.device)
        outputs, normalized = layers.add_norm(
            branch, residual, noise, norm.weight, norm.bias, norm.eps, self.fused
        )
        if self._is_inference:
            return outputs
        rules = tape.affine_rules(norm.weight, norm.bias, norm.normalized_shape, normalized)
        return tape.record(outputs, tape.nodes_of(branch, residual), rules, self._rows)
