"""The trainer's steps against `higher`, finite differences, second-order autograd and plain `transformers`."""

from functools import partial

import numpy as np
import pytest
import torch

from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.methods.recipes import RECIPES, Recipe
from pgmwn_fast.methods.simcse import SimCSEJob, simcse_loss

from .figures import FLOOR
from .peers import LiveCategories, finite_difference_step, higher_step, plain_step, second_order_step
from .step_contest import SHAPES, Contest
from .workloads import generated_titles, padded_batch

CYCLE = Recipe().meta_every
full = pytest.mark.full


def compare_exact_step(compare, contest, case, rounds):
    peers = {
        "higher": contest.meta_peer(higher_step),
        "finite differences": contest.meta_peer(finite_difference_step),
        FLOOR: contest.floor(products=8 + contest.job.recipe.soft_labels),
    }
    ours = partial(contest.loop.run, 1)
    compare(case, ours, peers, group="exact meta step", rounds=contest.rounds(rounds), warmup=1)


def compare_default_training(compare, contest, case, rounds):
    peers = {"transformers": contest.plain_peer(CYCLE), FLOOR: contest.floor(products=3 * (CYCLE - 1) + 9)}
    ours, group = partial(contest.loop.run, CYCLE), f"default training, {CYCLE} steps"
    compare(case, ours, peers, group=group, rounds=contest.rounds(rounds), warmup=1)


@pytest.mark.parametrize(
    ("shape", "soft_labels"),
    [("MiniLM-L6", False), ("MiniLM-L6", True), pytest.param("bert-base", False, marks=full)],
)
def test_exact_step(compare, device, shape, soft_labels):
    contest = Contest(shape, device, Recipe(meta_every=1, soft_labels=soft_labels))
    case = f"{contest.case}, {'soft' if soft_labels else 'hard'} labels"
    compare_exact_step(compare, contest, case, rounds=7 if shape == "MiniLM-L6" else 3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("amp", [True, pytest.param(False, marks=full)], ids=["amp", "float32"])
def test_default_training(compare, device, shape, amp):
    contest = Contest(shape, device, Recipe(), amp)
    compare_default_training(compare, contest, contest.case, rounds=3 if shape == "MiniLM-L6" else 1)


@full
@pytest.mark.parametrize(("batch_size", "tokens"), [(8, None), (256, None), (32, 5), (32, 128)])
def test_other_sizes(compare, device, batch_size, tokens):
    workload = tokens and generated_titles(tokens=tokens)
    contest = Contest("MiniLM-L6", device, Recipe(), batch_size=batch_size, workload=workload)
    rounds = 1 if batch_size * (tokens or 21) > 2000 else 5
    compare_default_training(compare, contest, f"{contest.case}, batch {batch_size}", rounds)


@full
def test_against_compiled_training_on_batches_grouped_by_length(compare, device):
    contest = Contest("MiniLM-L6", device, Recipe())
    # A round takes one batch from each of CYCLE equal bands of length, so it is as long as the average round.
    bands = np.array_split(np.argsort(contest.examples.tokens.lengths, kind="stable"), CYCLE)
    generator = np.random.default_rng(0)

    def similar_rows(step):
        band = bands[step % CYCLE]
        return band[generator.integers(len(band) - 32) :][:32]

    peers = {
        "eager": contest.plain_peer(CYCLE, rows_of=similar_rows),
        "compiled": contest.plain_peer(CYCLE, torch.compile(contest.stock, dynamic=True), similar_rows),
    }
    ours, group = partial(contest.loop.run, CYCLE), f"{CYCLE} steps; the peers group by length"
    compare(contest.case, ours, peers, group=group, rounds=contest.rounds(5), warmup=3)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_paper_step(compare, device, shape):
    contest = Contest(shape, device, RECIPES["paper"])
    every_name = np.arange(len(contest.names))
    name_ids, name_mask, _ = padded_batch(Examples(contest.names, every_name), every_name, device)
    model = LiveCategories(contest.stock.bert, name_ids, name_mask).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, fused=True)
    peers = {"second-order autograd": contest.meta_peer(second_order_step, model, optimizer)}
    ours, rounds = partial(contest.loop.run, 1), contest.rounds(3 if shape == "MiniLM-L6" else 1)
    compare(contest.case, ours, peers, group="paper step, live categories", rounds=rounds, warmup=1)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_simcse_step(compare, device, shape):
    contest = Contest(shape, device, RECIPES["paper"])
    contest.start(SimCSEJob(contest.model, contest.examples.tokens, contest.options))
    upcoming = contest.upcoming()

    def with_transformers():
        ids, mask, _ = contest.batch(np.tile(contest.job.batch_rows(next(upcoming)), 2))
        with torch.autocast(device.type, contest.precision, enabled=contest.precision is not None):
            views = contest.stock.bert(ids, attention_mask=mask).pooler_output
        plain_step(contest.optimizer, simcse_loss(*views.float().chunk(2)))

    ours, peers = partial(contest.loop.run, 1), {"transformers": with_transformers}
    compare(contest.case, ours, peers, group="SimCSE step", rounds=contest.rounds(3), warmup=1)


@full
@pytest.mark.parametrize("shape", SHAPES)
def test_many_categories(compare, device, shape):
    many, few = (
        Contest(shape, device, Recipe(), workload=generated_titles(categories))
        for categories in (10_000, 200)
    )
    ours, peers = partial(many.loop.run, CYCLE), {"ours at 200": partial(few.loop.run, CYCLE)}
    rounds = many.rounds(5 if shape == "MiniLM-L6" else 1)
    compare(many.case, ours, peers, group=f"{CYCLE} steps at 10,000 categories", rounds=rounds, warmup=1)
