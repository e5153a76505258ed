"""Runs the layers of the packed encoder with int8 products. Attention and the residual stream stay in float32."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from pgmwn_fast.ops._encoder.attention import PackedAttention
from pgmwn_fast.ops._encoder.int8 import Int8Linear, add_norm_quantize, dequantize, gelu_quantize, quantize


class Int8Layer(NamedTuple):
    heads: int
    mix_norm: nn.LayerNorm
    out_norm: nn.LayerNorm
    qkv: Int8Linear
    mix: Int8Linear
    widen: Int8Linear
    narrow: Int8Linear


def run_int8_layers(layers: Sequence[Int8Layer], states: Tensor, attention: PackedAttention) -> Tensor:
    """Takes the embedded tokens [T, D] to the last layer's states."""
    states = states.float()
    quantized = quantize(states)
    for layer in layers:
        attended = quantize(attention(dequantize(layer.qkv(quantized)), layer.heads))
        states, quantized = add_norm_quantize(layer.mix(attended), states, layer.mix_norm)
        activated = gelu_quantize(layer.widen(quantized))
        states, quantized = add_norm_quantize(layer.narrow(activated), states, layer.out_norm)
    return states
