"""A trained model with all that prediction needs, and its folder on disk."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.tokens import Tokens, tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.encoder import Pooling
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.loading import load_encoder, quiet_transformers
from pgmwn_fast.models.ngrams import NgramModel

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelCard:
    """What `model.json` holds beside `format_version`."""

    head: str
    pooling: Pooling
    max_tokens: int
    reading: Reading
    categories: Sequence[str]
    ngram_weight: float = 0.0
    temperature: float = 1.0


@dataclass
class TrainedModel:
    classifier: Classifier
    tokenizer: Any
    card: ModelCard
    ngrams: NgramModel | None = None

    def tokenize(self, texts: Sequence[str], queries: Sequence[str] | None = None) -> Tokens:
        return tokenize(self.tokenizer, texts, self.card.max_tokens, queries)

    def logits(self, titles: Tokens) -> Iterator[tuple[slice, Tensor]]:
        """[batch, C] at a time, before the temperature."""
        head = self.classifier.head
        for rows, output in self.classifier.infer(titles):
            logits = head.scale * output.scores + head.shift
            if self.ngrams is not None:
                scores = torch.from_numpy(self.ngrams.scores(titles.select(rows)))
                logits += self.card.ngram_weight * scores.to(logits)
            if not logits.isfinite().all():
                raise UserError("the model's scores are not finite numbers")
            yield rows, logits

    def probabilities(self, titles: Tokens) -> Iterator[tuple[slice, Tensor]]:
        for rows, logits in self.logits(titles):
            yield rows, (logits / self.card.temperature).softmax(1)

    def top_categories(self, titles: Tokens, count: int = 1) -> tuple[Tensor, Tensor]:
        """The probabilities and the indices of each title's best categories, [n, count] each, on the CPU."""
        probabilities = torch.empty(len(titles), count)
        indices = torch.empty(len(titles), count, dtype=torch.long)
        for rows, of_batch in self.probabilities(titles):
            best = of_batch.topk(count)
            probabilities[rows], indices[rows] = best.values.cpu(), best.indices.cpu()
        return probabilities, indices

    def save(self, folder: Path) -> None:
        model = self.classifier.encoder.to_transformers()
        with quiet_transformers():
            model.save_pretrained(folder / "encoder", state_dict=_unshared(model.state_dict()))
            self.tokenizer.save_pretrained(folder / "encoder")
        safetensors.torch.save_file(_unshared(self.classifier.head.state_dict()), folder / "head.safetensors")
        if self.ngrams is not None:
            safetensors.numpy.save_file(self.ngrams.to_arrays(), folder / "ngrams.safetensors")
        card = {"format_version": FORMAT_VERSION, **asdict(self.card)}
        (folder / "model.json").write_text(json.dumps(card, indent=2, ensure_ascii=False), encoding="utf-8")
        for path in [*folder.glob("*.safetensors"), *folder.glob("encoder/*.safetensors")]:
            shutil.copymode(
                folder / "model.json", path
            )  # safetensors writes for the owner alone, whatever the umask

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "TrainedModel":
        if not (folder / "model.json").is_file():
            raise UserError(f"{folder} is not a model: it has no model.json. Give the --out folder of a run")
        try:
            fields = json.loads((folder / "model.json").read_text(encoding="utf-8"))
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format {version}, and this release reads {FORMAT_VERSION}: upgrade pgmwn_fast"
                )
            card = ModelCard(**fields | {"reading": Reading(**fields["reading"])})
            encoder, tokenizer = load_encoder(str((folder / "encoder").absolute()), card.pooling)
            head = HEADS[card.head](len(card.categories), encoder.width)
            head.load_state_dict(safetensors.torch.load_file(folder / "head.safetensors"))
            ngrams = None
            if card.ngram_weight:
                ngrams = NgramModel.from_arrays(safetensors.numpy.load_file(folder / "ngrams.safetensors"))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise UserError(f"the model in {folder} is damaged: {type(error).__name__}: {error}") from error
        return cls(Classifier(encoder, head).to(device).eval(), tokenizer, card, ngrams)


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses views of one flat buffer."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
