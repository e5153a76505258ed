"""Steps on query-product pairs, with an encoder shaped like the multilingual MiniLM."""

from dataclasses import replace
from functools import partial

import pytest

from pgmwn_fast.data.reading import Reading
from pgmwn_fast.methods.recipes import choose_recipe

from .peers import awp_step
from .step_contest import BANDS, Contest
from .workloads import multilingual

pytestmark = pytest.mark.full


def contest_of(device, method):
    workload, vocabulary = multilingual("esci/train.csv", Reading(has_queries=True), 128)
    recipe = replace(choose_recipe(method=method, task="relevance"), dropout=0.1)
    contest = Contest("MiniLM-L12", device, recipe, BANDS, workload=workload, vocab_size=vocabulary)
    contest.job.state.step += contest.loop.steps // 2  # past AWP's warm-up
    contest.start(contest.job)
    return contest


def test_plain_step(compare, device):
    contest = contest_of(device, "ce")
    contest.time(compare, contest.case, {"transformers": contest.plain_peer()}, "relevance step", rounds=2)


def test_awp_step(compare, device):
    contest = contest_of(device, "ce:awp")
    peers = {
        "transformers": contest.peer(partial(awp_step, contest.stock, contest.optimizer, contest.loss_fn))
    }
    contest.time(compare, contest.case, peers, "relevance step with AWP", rounds=1)


@pytest.mark.parametrize("switch", ["awp", "ema"])
def test_cost_of_a_technique(compare, device, switch):
    with_it, without = (contest_of(device, method) for method in (f"ce:{switch}", "ce"))
    case, peers = f"{with_it.case}, {switch}", {"ours without": without.ours}
    with_it.time(compare, case, peers, "relevance step with a technique", rounds=4)
