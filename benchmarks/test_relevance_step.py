"""Steps on query-product pairs, with an encoder shaped like the multilingual MiniLM."""

from dataclasses import replace
from functools import partial

import pytest

from pgmwn_fast.methods.recipes import choose_recipe

from .peers import awp_step
from .step_contest import Contest
from .workloads import pairs

pytestmark = pytest.mark.full
STEPS = 2


def contest_of(device, method):
    workload, vocabulary = pairs()
    recipe = replace(choose_recipe(method=method, task="relevance"), dropout=0.1)
    contest = Contest("MiniLM-L12", device, recipe, workload=workload, vocab_size=vocabulary)
    contest.job.state.step += contest.loop.steps // 2  # past AWP's warm-up
    contest.loop.run(200 * contest.job.use_graphs)
    return contest


def test_plain_step(compare, device):
    contest = contest_of(device, "ce")
    ours, peers = partial(contest.loop.run, STEPS), {"transformers": contest.plain_peer(STEPS)}
    compare(contest.case, ours, peers, group=f"{STEPS} relevance steps", rounds=contest.rounds(3), warmup=1)


def test_awp_step(compare, device):
    contest = contest_of(device, "ce:awp")
    upcoming = contest.upcoming()

    def with_transformers():
        batch = contest.batch(contest.job.batch_rows(next(upcoming)))
        awp_step(contest.stock, contest.optimizer, contest.loss_fn, batch)

    ours, peers = partial(contest.loop.run, 1), {"transformers": with_transformers}
    compare(contest.case, ours, peers, group="relevance step with AWP", rounds=contest.rounds(3), warmup=1)


@pytest.mark.parametrize("switch", ["awp", "ema"])
def test_cost_of_a_technique(compare, device, switch):
    with_it, without = (contest_of(device, method) for method in (f"ce:{switch}", "ce"))
    ours, peers = partial(with_it.loop.run, 1), {"ours without": partial(without.loop.run, 1)}
    compare(f"{with_it.case}, {switch}", ours, peers, group="relevance step with a technique", rounds=15)
