import copy

import numpy as np
import pytest
import torch
import transformers

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.packing import Packer
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.models.languages import DEFAULT_ENCODER
from pgmwn_fast.models.loading import load_encoder, wrap_encoder
from pgmwn_fast.models.packed import PackedEncoder
from pgmwn_fast.ops._encoder.int8 import has_int8
from pgmwn_fast.training.optimizers import flatten
from tests.tiny import GENERAL_FAMILIES, PACKED_FAMILIES, TOKENIZER, save_tiny_encoder, tiny_model

TITLES = [*demo_catalogue(12).titles, "x", "Чайник электрический 1,7 л", "red mug " * 50]


@torch.no_grad()
def embed_one_by_one(model, tokenizer, pooling):
    reader = model.eval().get_encoder() if model.config.is_encoder_decoder else model.eval()
    ids = [
        tokenizer(title, truncation=True, max_length=64, return_tensors="pt").input_ids for title in TITLES
    ]
    states = [reader(input_ids=row.to(model.device)).last_hidden_state[0] for row in ids]
    return torch.stack([state.mean(0) if pooling == "mean" else state[0] for state in states])


def embed(encoder, tokenizer, device="cpu"):
    tokens = tokenize(tokenizer, TITLES, 64)
    return encoder.eval()(
        Packer.fitting([tokens], encoder.layout(None)).pack(tokens).to(torch.device(device))
    )


@pytest.mark.parametrize("pooling", ["mean", "first"])
@pytest.mark.parametrize("family", PACKED_FAMILIES + GENERAL_FAMILIES)
def test_matches_transformers(family, pooling, each_device):
    model = tiny_model(family).to(each_device)
    expected = embed_one_by_one(copy.deepcopy(model), TOKENIZER, pooling)
    encoder = wrap_encoder(model, pooling)
    assert isinstance(encoder, PackedEncoder) == (family in PACKED_FAMILIES)
    torch.testing.assert_close(embed(encoder, TOKENIZER, each_device), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", [*PACKED_FAMILIES, "albert", "deberta-v2"])
def test_pairs_match_transformers(family):
    model, queries = tiny_model(family).eval(), ["red mug"] * len(TITLES)
    names = ["input_ids", "token_type_ids"][: 1 + (getattr(model.config, "type_vocab_size", 0) > 1)]
    expected = []
    for pair in zip(queries, TITLES, strict=True):
        inputs = TOKENIZER(
            *pair, truncation=True, max_length=64, return_tensors="pt", return_token_type_ids=True
        )
        expected.append(model(**{name: inputs[name] for name in names}).last_hidden_state[0, :4].mean(0))
    encoder, tokens = wrap_encoder(model, "query").eval(), tokenize(TOKENIZER, TITLES, 64, queries)
    found = encoder(Packer.fitting([tokens], encoder.layout(None)).pack(tokens), torch.zeros(4, 32))
    torch.testing.assert_close(found, torch.stack(expected), rtol=1e-4, atol=1e-5)


LARGE_MODELS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]


@pytest.mark.parametrize(
    "name",
    [DEFAULT_ENCODER, *(pytest.param(name, marks=pytest.mark.large_download) for name in LARGE_MODELS)],
)
def test_real_weights_match_transformers(name):
    try:
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    encoder, tokenizer = load_encoder(name, "mean")
    assert isinstance(encoder, PackedEncoder)
    torch.testing.assert_close(
        embed(encoder, tokenizer), embed_one_by_one(model, tokenizer, "mean"), rtol=1e-3, atol=5e-5
    )


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_trained_weights_go_back_into_the_transformers_model(family):
    encoder = wrap_encoder(tiny_model(family), "mean")
    original = encoder.words.detach().clone()
    used = np.unique(tokenize(TOKENIZER, TITLES, 64).ids)
    encoder.train_only_tokens(used)
    weights = flatten(encoder.parameters()).data
    weights.add_(0.05 * torch.randn_like(weights))

    model = encoder.to_transformers()
    torch.testing.assert_close(
        embed(encoder, TOKENIZER), embed_one_by_one(model, TOKENIZER, "mean"), rtol=1e-4, atol=1e-5
    )
    unused = np.setdiff1d(np.arange(1, len(original)), used)
    assert torch.equal(model.get_input_embeddings().weight[unused], original[unused])


def test_folder_without_tokenizer_or_weights_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "bare")
    with pytest.raises(UserError, match="tokenizer"):
        load_encoder(str(tmp_path / "bare"), "mean")
    config = transformers.AutoConfig.from_pretrained(save_tiny_encoder(tmp_path / "short"))
    config.num_hidden_layers += 1
    config.save_pretrained(tmp_path / "short")
    with pytest.raises(UserError, match="lacks 16 of its weights"):
        load_encoder(str(tmp_path / "short"), "mean")


@pytest.mark.skipif(not has_int8(torch.ones(1)), reason="needs the int8 kernel")
def test_modernbert_takes_int8_only_for_its_weights_gradients():
    encoder, results = wrap_encoder(tiny_model("modernbert"), "mean"), []
    for encoder.int8 in (False, True):
        embeddings = embed(encoder, TOKENIZER)
        gradients = torch.autograd.grad(embeddings[:, 0].sum(), [encoder.words, encoder.layers[0].qkv.weight])
        results.append((embeddings, *gradients))
    (*exact, of_weight), (*found, rounded) = results
    assert all(map(torch.equal, exact, found))
    assert 1e-4 < (rounded - of_weight).norm() / of_weight.norm() < 0.05
