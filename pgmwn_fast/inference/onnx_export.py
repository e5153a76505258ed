"""Exports a categorizer as one ONNX graph, from token ids to calibrated probabilities."""

import json
import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pgmwn_fast.data.fields import (
    DETAIL_CHARACTERS,
    DETAIL_TOKENS,
    FILLED_CHARACTERS,
    SHORT_CHARACTERS,
    Fields,
)
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import CHARACTERS_PER_TOKEN, CHARACTERS_TO_CLEAN, MARKUP, Tokens
from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.models.encoder import last_states
from pgmwn_fast.models.ngrams import DETAILS_WEIGHT, NgramModel, bigram_keys, title_scales, with_parents

_CHECKED_TEXTS = 32
_TOLERANCE = 1e-3


class _NgramScores(nn.Module):
    """Computes `NgramModel.scores` for a padded batch. ONNX has no sparse product and no sorted search."""

    def __init__(self, model: NgramModel) -> None:
        super().__init__()
        self._arrays = {name: torch.from_numpy(array.copy()) for name, array in model.to_arrays().items()}
        self._size = len(model.features.keys)

    def _columns(self, keys: Tensor) -> Tensor:
        """Finds by bisection the last known key that is not above each of `keys`."""
        columns = torch.zeros_like(keys)
        for bit in reversed(range(self._size.bit_length())):
            further = (columns + 2**bit).clamp_max(self._size - 1)
            columns = further.where(self._arrays["keys"][further] <= keys, columns)
        return columns

    def forward(
        self, ids: Tensor, mask: Tensor, detail_ids: Tensor | None, detail_mask: Tensor | None
    ) -> Tensor:
        scores = self._products(ids, mask)
        if detail_ids is not None and detail_mask is not None:
            scores = scores + DETAILS_WEIGHT * self._products(detail_ids, detail_mask)
            scores = scores * title_scales(detail_mask.amax(1, keepdim=True))
        scores = scores + self._arrays["bias"]
        return with_parents(scores, self._arrays["columns"]) if "columns" in self._arrays else scores

    def _products(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Returns the texts' features times the weights."""
        arrays = self._arrays
        keys = torch.cat([ids, bigram_keys(ids[:, :-1], ids[:, 1:])], dim=1)  # [N, G]
        keys = keys.where(torch.cat([mask, mask[:, 1:]], dim=1) > 0, -1)
        columns, places = self._columns(keys), torch.arange(keys.shape[1])
        is_repeat = ((keys[:, :, None] == keys[:, None]) & (places < places[:, None])).any(2)
        values = arrays["rarity"][columns] * ((arrays["keys"][columns] == keys) & ~is_repeat)
        is_added = arrays["is_added"][columns]
        values = F.normalize(values * ~is_added) + F.normalize(values) * is_added

        starts = arrays["starts"][columns].long()
        counts = (arrays["starts"][columns + 1] - starts) * (values != 0)
        categories = len(arrays["bias"])
        text, gram, offset = (torch.arange(categories) < counts[..., None]).nonzero().unbind(1)
        entries = starts[text, gram] + offset
        cells = text * categories + arrays["categories"][entries]
        terms = values[text, gram] * arrays["values"][entries]
        return values.new_zeros(ids.shape[0] * categories).scatter_add(0, cells, terms).view(-1, categories)


class _Graph(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        model = predictor.model
        self.encoder, self.head = model.classifier.encoder.to_transformers(), model.classifier.head
        self.encoder.set_attn_implementation("eager")
        self.ngrams = _NgramScores(model.ngrams) if model.ngrams else None
        self._predictor = predictor

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        detail_ids: Tensor | None = None,
        detail_mask: Tensor | None = None,
    ) -> Tensor:
        states = last_states(self.encoder, input_ids=input_ids, attention_mask=attention_mask)
        shares = attention_mask[..., None] / attention_mask.sum(1)[:, None, None]
        items = (states * shares).sum(1) if self._predictor.card.pooling == "mean" else states[:, 0]
        scores = self.head(items, self.head.names, None).scores
        ngram_scores = (
            self.ngrams(input_ids, attention_mask, detail_ids, detail_mask) if self.ngrams else None
        )
        return self._predictor.softmax(self._predictor.combine(scores, ngram_scores))


def export_onnx(model_folder: Path, folder: Path) -> None:
    """Writes a saved model's graph, its tokenizer and `serving.json`, and checks the graph against the model."""
    predictor = Predictor.load(model_folder, "cpu", amp=False)
    model, card = predictor.model, predictor.card
    if card.reading.has_queries:
        raise UserError("export takes a categorizer, and this is a model of --task relevance")
    tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.enable_truncation(card.max_tokens, direction=model.tokenizer.truncation_side)
    pad_id = model.tokenizer.pad_token_id or 0
    tokenizer.enable_padding(pad_id=pad_id)
    tokenizer.save(str(folder / "tokenizer.json"))
    serving = {
        "categories": card.categories,
        "text_columns": card.reading.text_columns,
        "temperature": card.temperature,
        "confidence_limits": card.confidence_limits,
        "characters_to_clean": CHARACTERS_TO_CLEAN,
        "markup": f"(?is){MARKUP.pattern}",
        "max_characters": card.max_tokens * CHARACTERS_PER_TOKEN,
    }
    if card.reading.detail_columns:
        serving["details"] = {
            "columns": card.reading.detail_columns,
            "characters": DETAIL_CHARACTERS,
            "tokens": DETAIL_TOKENS,
            "short_characters": SHORT_CHARACTERS,
            "filled_characters": FILLED_CHARACTERS,
        }
    (folder / "serving.json").write_text(json.dumps(serving, indent=2, ensure_ascii=False), encoding="utf-8")

    names = model.category_texts()[:_CHECKED_TEXTS]
    texts = [*names, " ".join(names)]
    details = ["", *[" ".join(names[:3])] * len(names)]
    tokens = model.tokenize_rows(Texts(texts, fields=list(map(Fields, texts, details))))
    expected, inputs = predictor.chunk_probabilities(tokens).numpy(), _padded(tokens, pad_id)
    _write_graph(_Graph(predictor).eval(), inputs, folder / "model.onnx")
    for path in folder.iterdir():
        shutil.copymode(folder / "serving.json", path)
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    for rows in (slice(None), slice(1, 2)):  # the second has a shape that was not traced
        (found,) = session.run(None, _padded(tokens.select(rows), pad_id))
        error = np.abs(found - expected[rows]).max()
        if not error < _TOLERANCE:
            raise UserError(f"this encoder does not export faithfully: a probability is off by {error:.3g}")


def _padded(tokens: Tokens, pad_id: int) -> dict[str, np.ndarray]:
    """Returns the graph's inputs."""
    inputs: dict[str, np.ndarray] = {}
    for part, names in (
        (tokens, ("input_ids", "attention_mask")),
        (tokens.details, ("detail_ids", "detail_mask")),
    ):
        if part is not None:
            mask = np.arange(part.lengths.max()) < part.lengths[:, None]
            ids = np.full(mask.shape, pad_id, dtype=np.int64)
            ids[mask] = part.flatten()[0]
            inputs.update(zip(names, (ids, mask.astype(np.int64)), strict=True))
    return inputs


def _write_graph(graph: nn.Module, inputs: dict[str, np.ndarray], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it misses
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                tuple(map(torch.from_numpy, inputs.values())),
                output_names=["probabilities"],
                dynamic_shapes={
                    name: {0: "titles", 1: "details" if "detail" in name else "tokens"} for name in inputs
                },
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export this encoder to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)
