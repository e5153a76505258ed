"""The packed encoder for BERT and its relatives, which normalise after each residual connection."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from pgmwn_fast.models.encoder import Pooling
from pgmwn_fast.models.packed import PackedEncoder
from pgmwn_fast.models.packed_pass import PackedPass
from pgmwn_fast.ops._encoder.attention import distances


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


FAMILIES = {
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
    "mpnet": _Family(
        query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        mix="attention.attn.o",
        mix_norm="attention.LayerNorm",
        positions_follow_padding=True,
    ),
}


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

    def forward(self, states: Tensor, run: PackedPass, distance_bias: Tensor | None) -> Tensor:
        qkv, residual = run.linear(states, self.qkv_weight, self.qkv_bias)
        mixed, _ = run.linear(run.attention(qkv, self._heads, distance_bias), self.mix.weight, self.mix.bias)
        states = run.add_norm(mixed, residual, self.mix_norm, self._drops_mix)

        widened, residual = run.linear(states, self.widen.weight, self.widen.bias)
        narrowed, _ = run.linear(run.activate(widened, self.activation), self.narrow.weight, self.narrow.bias)
        return run.add_norm(narrowed, residual, self.out_norm)


class BertEncoder(PackedEncoder):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        config, embeddings = model.config, model.embeddings
        super().__init__(model, pooling)
        family = FAMILIES[config.model_type]
        self._first_position = config.pad_token_id + 1 if family.positions_follow_padding else 0
        self.positions = embeddings.position_embeddings.weight
        self.segments = getattr(getattr(embeddings, "token_type_embeddings", None), "weight", None)
        self.norm = embeddings.LayerNorm
        layers = attrgetter(family.layers)(model)
        self.layers = nn.ModuleList(_Layer(layer, family, config.num_attention_heads) for layer in layers)
        if config.model_type == "mpnet":  # its table of a few hundred numbers stays as it was pretrained
            table = model.encoder.relative_attention_bias.weight.detach()
            buckets = model.encoder.relative_position_bucket(-distances(table.device))
            self.distance_bias = table[buckets].T.contiguous()

    def run_layers(
        self, run: PackedPass, lookups: dict[Tensor, Tensor], positions: Tensor, marks: Tensor
    ) -> Tensor:
        own = {self.positions: positions + self._first_position if self._first_position else positions}
        if self.segments is not None:
            own[self.segments] = marks % min(len(self.segments), 2)
        run.cast_ahead(parameter for layer in self._typed_layers() for parameter in layer.linear_parameters())
        states = run.embed(lookups | own, self.norm)
        for layer in self.layers:
            states = layer(states, run, self.distance_bias)
        return states

    def _typed_layers(self) -> Iterable[_Layer]:
        return cast(Iterable[_Layer], self.layers)

    def to_transformers(self) -> Any:
        for layer in self._typed_layers():
            layer.write_back()
        return super().to_transformers()
