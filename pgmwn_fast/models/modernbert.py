"""The packed encoder for ModernBERT, with its rotary positions, gated layers and local attention."""

from typing import Any

import torch
from torch import Tensor, nn

from pgmwn_fast.models.encoder import Pooling
from pgmwn_fast.models.packed import PackedEncoder
from pgmwn_fast.models.packed_pass import PackedPass
from pgmwn_fast.ops._encoder.attention import distances

_LOCAL = "sliding_attention"


class _Linear(nn.Module):
    """Shares a linear layer's weights, and gives it a fixed bias of zeros if it has none."""

    bias: Tensor

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight = source.weight
        if source.bias is None:
            self.register_buffer("bias", self.weight.new_zeros(len(self.weight)), persistent=False)
        else:
            self.bias = source.bias

    def forward(self, inputs: Tensor, run: PackedPass) -> Tensor:
        return run.linear(inputs.to(run.dtype), self.weight, self.bias)[0]


class _Layer(nn.Module):
    def __init__(self, source: Any, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.attention_norm = source.attn_norm if isinstance(source.attn_norm, nn.LayerNorm) else None
        self.qkv, self.mix = _Linear(source.attn.Wqkv), _Linear(source.attn.Wo)
        self.gate_norm, self.activation = source.mlp_norm, source.mlp.act
        self.widen, self.narrow = _Linear(source.mlp.Wi), _Linear(source.mlp.Wo)

    def forward(
        self, states: Tensor, run: PackedPass, rotation: tuple[Tensor, Tensor], distance_bias: Tensor | None
    ) -> Tensor:
        """`states` stay in the weights' dtype, since a few of their numbers grow to tens of thousands."""
        normalized = states if self.attention_norm is None else run.layer_norm(states, self.attention_norm)
        halves = self.qkv(normalized, run).unflatten(1, (3, self._heads, 2, -1))
        cosines, sines = rotation
        rotated = (halves * cosines).addcmul(halves.flip(3), sines).flatten(1)
        states = states + run.dropped(self.mix(run.attention(rotated, self._heads, distance_bias), run))

        inputs, gates = self.widen(run.layer_norm(states, self.gate_norm), run).chunk(2, dim=1)
        return states + self.narrow(run.dropped(run.activate(inputs, self.activation) * gates), run)


class ModernBertEncoder(PackedEncoder):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__(model, pooling)
        heads, self._layer_kinds = model.config.num_attention_heads, list(model.config.layer_types)
        self.norm, self.rotary = model.embeddings.norm, model.rotary_emb
        self.layers = nn.ModuleList(_Layer(layer, heads) for layer in model.layers)
        self.final_norm = model.final_norm
        is_far = distances(self.words.device).abs() > model.config.sliding_window
        self.distance_bias = self.words.new_zeros(heads, len(is_far)).masked_fill_(is_far, -torch.inf)

    def runs_in_int8(self) -> bool:
        """Never: this model magnifies the errors that one layer hands to the next, in either pass."""
        return False

    def run_layers(
        self, run: PackedPass, lookups: dict[Tensor, Tensor], positions: Tensor, marks: Tensor
    ) -> Tensor:
        states = run.dropped(run.layer_norm(run.look_up(lookups, self.words.dtype), self.norm))
        rotations = {kind: self._rotation(positions, kind, run.dtype) for kind in set(self._layer_kinds)}
        for layer, kind in zip(self.layers, self._layer_kinds, strict=True):
            states = layer(states, run, rotations[kind], self.distance_bias if kind == _LOCAL else None)
        return run.layer_norm(states, self.final_norm)

    def _rotation(self, positions: Tensor, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the factors [T, 3, 1, 2, head width / 2] on each half of a head and on its other half.

        Queries and keys are turned by their positions' angles, and values are left as they are.
        """
        cosines, sines = (
            part[0].unflatten(1, (1, 2, -1)) for part in self.rotary(self.words, positions[None], kind)
        )
        sines = torch.cat([-sines[:, :, :1], sines[:, :, 1:]], dim=2)
        return (
            torch.stack([cosines, cosines, torch.ones_like(cosines)], dim=1).to(dtype),
            torch.stack([sines, sines, torch.zeros_like(sines)], dim=1).to(dtype),
        )
