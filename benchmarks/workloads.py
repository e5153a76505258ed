"""Encoders and titles for the step benchmarks. The weights are random, which changes no timing."""

import functools
import os
from pathlib import Path

import numpy as np
import torch
import transformers

from pgmwn_fast.data.catalogue import category_indices, category_names, read_catalogue
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.tokens import ID_MASK, Tokens, distinct_ids, tokenize
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.languages import DEFAULT_ENCODER, MULTILINGUAL_ENCODER
from pgmwn_fast.models.loading import wrap_encoder

DATA = Path(
    os.environ.get(
        "PGMWN_BENCHMARK_DATA", Path(__file__).parents[2] / "shared/data/amazon_electronics/train.csv"
    )
)
ENCODER = os.environ.get("PGMWN_BENCHMARK_ENCODER", DEFAULT_ENCODER)
SHAPES = {
    "MiniLM-L6": {
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "intermediate_size": 1536,
    },
    "MiniLM-L12": {
        "hidden_size": 384,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 1536,
    },
    "bert-base": {},
    "MPNet": {},
    "ModernBERT": {},
}
_TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def bert_config(shape, dropout, **options):
    sizes = _TINY if os.environ.get("REHEARSE") else SHAPES[shape]
    if shape == "ModernBERT":  # it has no dropout by default
        return transformers.ModernBertConfig(**sizes, **options)
    return (transformers.MPNetConfig if shape == "MPNet" else transformers.BertConfig)(
        **sizes, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **options
    )


@functools.cache
def texts():
    """(what they are, a catalogue, a tokenizer): real titles if `DATA` exists. Otherwise nothing is downloaded."""
    if DATA.exists():
        return (
            "real titles",
            read_catalogue(DATA),
            transformers.AutoTokenizer.from_pretrained(ENCODER),
        )
    demo = demo_catalogue(13_000)
    return "generated titles", demo, transformers.BertTokenizer().train_new_from_iterator(demo.titles, 200)


@functools.cache
def titles():
    """(what they are, the examples, the category names)."""
    if not DATA.exists():
        return generated_titles()
    source, catalogue, tokenizer = texts()
    names = category_names(catalogue.labels)
    examples = Examples(tokenize(tokenizer, catalogue.titles, 64), category_indices(catalogue.labels, names))
    return source, examples, tokenize(tokenizer, names, 64)


def multilingual(path, reading, max_tokens):
    """As `titles`, for a file under the multilingual tokenizer, and the size of its vocabulary."""
    if not (path := DATA.parent.parent / path).exists():
        return generated_titles(categories=4 if reading.has_queries else 388), 250_002
    catalogue = read_catalogue(path, reading)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MULTILINGUAL_ENCODER)
    names = category_names(catalogue.labels)
    tokens = tokenize(tokenizer, catalogue.titles, max_tokens, catalogue.queries)
    examples = Examples(tokens, category_indices(catalogue.labels, names))
    source = "real pairs" if reading.has_queries else "real titles"
    return (source, examples, tokenize(tokenizer, names, max_tokens)), len(tokenizer)


def generated_titles(categories=228, tokens=None, rows=13_000):
    """Of `tokens` tokens each, or like real titles: 21 on average, and about 45 for the longest of 32."""
    generator = np.random.default_rng(0)

    def random_tokens(lengths):
        ids = 1000 + generator.zipf(1.2, lengths.sum()) % 8000
        return Tokens.of(ids.astype(np.int32), lengths)

    lengths = np.full(rows, tokens) if tokens else generator.gamma(5, 4.3, rows).astype(np.int64).clip(3, 64)
    texts = random_tokens(lengths)
    targets = np.concatenate([np.arange(categories), generator.zipf(1.3, rows - categories) % categories])
    source = f"titles of {tokens} tokens" if tokens else "generated titles"
    return source, Examples(texts, targets), random_tokens(generator.integers(3, 8, categories))


def our_job(bert, examples, names, recipe, options, device, precision, int8=False):
    """Makes the job that `train` would run on the `transformers` model `bert`, whose weights it takes over."""
    encoder = wrap_encoder(bert, recipe.pooling)
    model = Classifier(encoder, HEADS[recipe.head](len(names), encoder.width)).to(device)
    encoder.train_only_tokens(distinct_ids([examples.tokens, names]))
    model.precision, encoder.int8 = precision, int8
    return CategorizeJob(model, examples, names, recipe, options)


def padded_batch(examples, rows, device):
    """(ids, attention mask, targets), padded to the batch's longest title."""
    tokens = examples.tokens.select(rows)
    mask = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
    ids = np.zeros(mask.shape, dtype=np.int64)
    ids[mask] = tokens.flatten()[0] & ID_MASK
    return [
        torch.from_numpy(array).to(device) for array in (ids, mask.astype(np.int64), examples.targets[rows])
    ]


def classifier_losses(model, batch, precision=None):
    ids, mask, targets = batch
    with torch.autocast(ids.device.type, precision, enabled=precision is not None):
        return torch.nn.functional.cross_entropy(
            model(ids, attention_mask=mask).logits.float(), targets, reduction="none"
        )
