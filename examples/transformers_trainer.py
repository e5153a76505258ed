"""The LDAM loss in a `transformers.Trainer`, through `compute_loss_func`.

    pip install accelerate
    python examples/transformers_trainer.py

Nothing is downloaded: a tiny random BERT learns synthetic long-tailed data, where one token tells the class.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from pgmwn_fast.ops import ldam_margins, weighted_ldam_loss

CLASS_COUNTS = torch.tensor([300, 100, 40, 16])
CLASSES, VOCABULARY, LENGTH = len(CLASS_COUNTS), 40, 6


def make_rows(class_counts: Tensor) -> list[dict[str, Tensor]]:
    labels = torch.repeat_interleave(class_counts)
    tokens = torch.randint(1 + CLASSES, VOCABULARY, (len(labels), LENGTH))
    tokens[:, 1] = 1 + labels
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True)]


def train(folder: Path) -> Tensor:
    """Returns each class's recall on a balanced test set."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = BertConfig(vocab_size=VOCABULARY, num_labels=CLASSES, initializer_range=0.2, **sizes)
    model = BertForSequenceClassification(config)
    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=8,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    margins = ldam_margins(CLASS_COUNTS).to(arguments.device)

    def ldam(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
        # These logits are not cosines, so they take no scale. The divisor spans accumulated batches.
        total = weighted_ldam_loss(outputs.logits, labels, margins, scale=1.0, reduction="sum")
        return total / (len(labels) if num_items_in_batch is None else num_items_in_batch)

    trainer = Trainer(model, arguments, train_dataset=make_rows(CLASS_COUNTS), compute_loss_func=ldam)
    trainer.train()
    test = trainer.predict(make_rows(torch.full((CLASSES,), 25)))
    correct = torch.as_tensor(test.predictions.argmax(1) == test.label_ids)
    return correct.view(CLASSES, -1).float().mean(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("recall per class, most frequent first:", train(Path(scratch)).tolist())
