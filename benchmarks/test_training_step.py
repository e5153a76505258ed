"""The trainer's steps against `higher`, finite differences, second-order autograd and plain `transformers`."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.methods.recipes import RECIPES, Recipe
from pgmwn_fast.methods.simcse import SimCSEJob, simcse_loss
from pgmwn_fast.ops import extension

from .figures import FLOOR
from .peers import LiveCategories, finite_difference_step, higher_step, plain_step, second_order_step
from .step_contest import BANDS, SHAPES, Contest
from .workloads import generated_titles, multilingual, padded_batch

CYCLE = Recipe().meta_every
full = pytest.mark.full


def compare_default_training(compare, contest, case, rounds, **more_peers):
    # A meta step adds a forward pass, and five products in the last layer.
    products = 3 + (1 + 5 / len(contest.model.encoder.layers)) / CYCLE
    peers = {"transformers": contest.plain_peer(), **more_peers, FLOOR: contest.floor(products)}
    contest.time(compare, case, peers, "default training", rounds)


@pytest.mark.parametrize(
    ("shape", "labels"),
    [
        ("MiniLM-L6", "hard"),
        pytest.param("MiniLM-L6", "soft", marks=full),
        pytest.param("bert-base", "hard", marks=full),
    ],
)
def test_exact_step(compare, device, shape, labels):
    contest = Contest(shape, device, Recipe(meta_every=1, soft_labels=labels == "soft"), BANDS)
    peers = {
        "higher": contest.meta_peer(higher_step),
        "finite differences": contest.meta_peer(finite_difference_step),
        **contest.our_variants(),
        FLOOR: contest.floor(products=9 if labels == "soft" else 8),
    }
    rounds = 3 if shape == "MiniLM-L6" else 1
    contest.time(compare, f"{contest.case}, {labels} labels", peers, "exact meta step", rounds)


@pytest.mark.parametrize("shape", SHAPES)
def test_default_training(compare, device, shape):
    contest = Contest(shape, device, Recipe(), CYCLE)
    more_peers = {"not grouped": contest.ungrouped_peer(), **contest.our_variants()}
    compare_default_training(compare, contest, contest.case, 3 if shape == "MiniLM-L6" else 1, **more_peers)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_against_compiled_training(compare, device, shape):
    contest = Contest(shape, device, Recipe(), CYCLE)
    peers = {"compiled": contest.compiled_peer()}
    contest.time(compare, contest.case, peers, "default training, compiled peer", rounds=3)


@full
@pytest.mark.parametrize("meta_every", [CYCLE, 1])
def test_kernels_against_plain_torch(compare, device, meta_every):
    """Both sides are our own steps in float32. ATEN_CPU_CAPABILITY=avx2 holds both to AVX2."""
    if device.type != "cpu":
        pytest.skip("test_layers.py times the GPU's kernels")
    contest_of = partial(Contest, "MiniLM-L6", device, Recipe(meta_every=meta_every), meta_every, amp=False)
    without_kernels = mock.patch.object(extension, "cpu", None)
    contest, plain = contest_of(), without_kernels(contest_of)()
    case = f"{contest.case}, a meta step in {meta_every}"
    contest.time(compare, case, {"plain torch": without_kernels(plain.ours)}, "our kernels", rounds=3)


@full
@pytest.mark.parametrize("shape", ["MPNet", "ModernBERT"])
def test_other_encoders(compare, device, shape):
    contest = Contest(shape, device, Recipe(), CYCLE)
    compare_default_training(compare, contest, contest.case, rounds=1)


@full
def test_multilingual_encoder(compare, device):
    workload, vocabulary = multilingual("uhtt_appliances/all.csv.gz", Reading(), 64)
    contest = Contest("MiniLM-L12", device, Recipe(), CYCLE, workload=workload, vocab_size=vocabulary)
    compare_default_training(compare, contest, f"{contest.case}, multilingual", rounds=2)


@full
@pytest.mark.parametrize(("batch_size", "tokens"), [(8, None), (256, None), (32, 5), (32, 128)])
def test_other_sizes(compare, device, batch_size, tokens):
    workload = tokens and generated_titles(tokens=tokens)
    contest = Contest("MiniLM-L6", device, Recipe(), CYCLE, batch_size=batch_size, workload=workload)
    rounds = 1 if batch_size * (tokens or 21) > 2000 else 5
    compare_default_training(compare, contest, f"{contest.case}, batch {batch_size}", rounds)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_paper_step(compare, device, shape):
    contest = Contest(shape, device, RECIPES["paper"], BANDS)
    every_name = np.arange(len(contest.names))
    name_ids, name_mask, _ = padded_batch(Examples(contest.names, every_name), every_name, device)
    model = LiveCategories(contest.stock.bert, name_ids, name_mask).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, fused=True)
    peers = {"second-order autograd": contest.meta_peer(second_order_step, model, optimizer)}
    contest.time(compare, contest.case, peers, "paper step, live categories", rounds=1)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_simcse_step(compare, device, shape):
    contest = Contest(shape, device, RECIPES["paper"], BANDS)
    contest.start(SimCSEJob(contest.model, contest.examples.tokens, contest.options))

    def with_transformers(batch):
        ids, mask = (tensor.repeat(2, 1) for tensor in batch[:2])
        with torch.autocast(device.type, contest.precision, enabled=contest.precision is not None):
            views = contest.stock.bert(ids, attention_mask=mask).pooler_output
        plain_step(contest.optimizer, simcse_loss(*views.float().chunk(2)))

    peers = {"transformers": contest.peer(with_transformers)}
    contest.time(compare, contest.case, peers, "SimCSE step", rounds=2)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_many_categories(compare, device, shape):
    many, few = (
        Contest(shape, device, Recipe(), CYCLE, workload=generated_titles(categories))
        for categories in (10_000, 200)
    )
    rounds = 5 if shape == "MiniLM-L6" else 1
    many.time(compare, many.case, {"ours at 200": few.ours}, "a step at 10,000 categories", rounds)
