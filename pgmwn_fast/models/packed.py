"""Runs BERT and its relatives on packed sequences, recording their own tape."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from pgmwn_fast.data.packing import Layout, TokenBatch
from pgmwn_fast.meta.tape.rows import PackedRows
from pgmwn_fast.models.encoder import Encoder, Pooling
from pgmwn_fast.models.packed_pass import PackedPass, forget_prepared
from pgmwn_fast.ops._encoder.layers import gelu
from pgmwn_fast.ops.dispatch import LAYERS, has_layer_kernels, has_triton
from pgmwn_fast.ops.verify import verify_layers_once


@dataclass(frozen=True)
class _Family:
    """Where a `transformers` model keeps its parts."""

    layers: str = "encoder.layer"
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    mix: str = "attention.output.dense"
    mix_norm: str = "attention.output.LayerNorm"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    out_norm: str = "output.LayerNorm"
    activation: str = "intermediate.intermediate_act_fn"
    drops_mix: bool = True
    positions_follow_padding: bool = False


_FAMILIES = {
    "bert": _Family(),
    "roberta": _Family(positions_follow_padding=True),
    "xlm-roberta": _Family(positions_follow_padding=True),
    "distilbert": _Family(
        layers="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        mix="attention.out_lin",
        mix_norm="sa_layer_norm",
        widen="ffn.lin1",
        narrow="ffn.lin2",
        out_norm="output_layer_norm",
        activation="ffn.activation",
        drops_mix=False,
    ),
}


def can_pack(config: Any) -> bool:
    return config.model_type in _FAMILIES and not getattr(config, "is_decoder", False)


class _Layer(nn.Module):
    def __init__(self, source: nn.Module, family: _Family, heads: int) -> None:
        super().__init__()
        self._heads, self._drops_mix = heads, family.drops_mix
        self._projections = attrgetter(*family.query_key_value)(source)
        self.qkv_weight = nn.Parameter(torch.cat([layer.weight.detach() for layer in self._projections]))
        self.qkv_bias = nn.Parameter(torch.cat([layer.bias.detach() for layer in self._projections]))
        parts = attrgetter(family.mix, family.mix_norm, family.widen, family.narrow, family.out_norm)(source)
        self.mix, self.mix_norm, self.widen, self.narrow, self.out_norm = parts
        self.activation = attrgetter(family.activation)(source)
        self.write_back()
        for weight in (self.qkv_weight, self.mix.weight, self.widen.weight, self.narrow.weight):
            weight.grad_dtype = None  # a bfloat16 gradient is converted once, on its way into the flat buffer

    def write_back(self) -> None:
        """Points the source model's query, key and value at ours. The other parts are shared with it anyway."""
        weights, biases = self.qkv_weight.detach().chunk(3), self.qkv_bias.detach().chunk(3)
        for layer, weight, bias in zip(self._projections, weights, biases, strict=True):
            layer.weight.data, layer.bias.data = weight, bias

    def linear_parameters(self) -> list[Tensor]:
        others = [
            parameter
            for layer in (self.mix, self.widen, self.narrow)
            for parameter in (layer.weight, layer.bias)
        ]
        return [self.qkv_weight, self.qkv_bias, *others]

    def forward(self, states: Tensor, run: PackedPass) -> Tensor:
        qkv, residual = run.linear(states, self.qkv_weight, self.qkv_bias)
        mixed, _ = run.linear(run.attention(qkv, self._heads), self.mix.weight, self.mix.bias)
        states = run.add_norm(mixed, residual, self.mix_norm, self._drops_mix)

        widened, residual = run.linear(states, self.widen.weight, self.widen.bias)
        is_gelu = type(self.activation) is GELUActivation
        activated = gelu(widened, run.fused) if is_gelu else self.activation(widened)
        narrowed, _ = run.linear(activated, self.narrow.weight, self.narrow.bias)
        return run.add_norm(narrowed, residual, self.out_norm)


class PackedEncoder(Encoder):
    token_ids: Tensor | None
    """The token of each row of `words`, once the table is cut down."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        config, embeddings = model.config, model.embeddings
        super().__init__(config, pooling)
        family = _FAMILIES[config.model_type]
        self._source = (model,)  # in a tuple, so that its unused parts do not become our parameters
        self._first_position = config.pad_token_id + 1 if family.positions_follow_padding else 0
        self.words = embeddings.word_embeddings.weight
        self.positions = embeddings.position_embeddings.weight
        self.segments = getattr(getattr(embeddings, "token_type_embeddings", None), "weight", None)
        self.norm = embeddings.LayerNorm
        layers = attrgetter(family.layers)(model)
        self.layers = nn.ModuleList(_Layer(layer, family, config.num_attention_heads) for layer in layers)
        self.register_buffer("token_ids", None)

    def layout(self, precision: torch.dtype | None) -> Layout:
        like_states = self.positions.new_empty(0, dtype=precision)
        if has_triton(LAYERS, like_states):
            verify_layers_once(like_states.device, like_states.dtype)
        return "varlen" if has_layer_kernels(like_states) else "binned"

    def last_layer_parameters(self) -> list[Tensor]:
        return list(self.layers[-1].parameters())

    def word_table(self) -> Tensor:
        return self.words

    def train_only_tokens(self, token_ids: np.ndarray) -> None:
        # A catalogue uses a small part of the vocabulary, which can be most of a model's weights.
        table = self.to_transformers().embeddings.word_embeddings.weight.detach()
        self.token_ids = torch.from_numpy(np.union1d(token_ids, [0])).long().to(self.positions.device)
        self.words = nn.Parameter(table[self.token_ids.to(table.device)].to(self.positions))

    def accept_all_tokens(self) -> None:
        self.words = self.to_transformers().embeddings.word_embeddings.weight
        self.token_ids = None

    def token_states(self, batch: TokenBatch, rows: PackedRows, mark_table: Tensor | None) -> Tensor:
        ids, marks, positions = batch.ids.flatten(), batch.marks.flatten(), batch.grid[1].flatten()
        if self.token_ids is not None:
            ids = torch.searchsorted(self.token_ids, ids)
        lookups = {
            self.words: ids,
            self.positions: positions + self._first_position if self._first_position else positions,
        }
        if self.segments is not None:
            lookups[self.segments] = marks % min(len(self.segments), 2)
        if mark_table is not None:
            lookups[mark_table] = marks

        device_type, dtype = ids.device.type, self.words.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, enabled=False):
            dropout = self.dropout if self.training else 0.0
            run = PackedPass(batch, rows, dtype, dropout, self.training, self.int8)
            run.cast_ahead(
                parameter for layer in self._typed_layers() for parameter in layer.linear_parameters()
            )
            states = run.embed(list(lookups), list(lookups.values()), self.norm)
            for layer in self.layers:
                states = layer(states, run)
        return states

    def _typed_layers(self) -> Iterable[_Layer]:
        return cast(Iterable[_Layer], self.layers)

    def train(self, mode: bool = True) -> Self:
        if mode:
            forget_prepared(self)
        return super().train(mode)

    @torch.no_grad()
    def to_transformers(self) -> Any:
        (model,) = self._source
        for layer in self._typed_layers():
            layer.write_back()
        if self.token_ids is not None:
            table = model.embeddings.word_embeddings.weight
            table[self.token_ids.to(table.device)] = self.words.to(table)
        return model
