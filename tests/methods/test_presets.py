"""The baselines and ablations, each against its definition."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from sklearn.metrics import roc_auc_score

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.meta import ItemFeatures
from pgmwn_fast.meta.fixed_weights import SuperLossWeights
from pgmwn_fast.methods import ngram_fitting
from pgmwn_fast.methods.audit import Audit, audit_labels
from pgmwn_fast.methods.categorize import RetrainJob
from pgmwn_fast.methods.recipes import METHODS, choose_recipe
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.training.job import StepOptions
from tests.second_order import flat
from tests.tiny import TOKENIZER, demo_examples, tiny_job, whole_batches
from tests.training.test_loop import train


def first_step(job):
    (batch, *meta) = whole_batches(job, job.prepare(0, 10))
    with torch.no_grad():
        scores = job.reweighter.model(batch.titles).scores
    return batch, scores, job.reweighter.step(batch, *meta)


@pytest.mark.parametrize("method", ["ce", "ldam"])
def test_plain_methods_are_unweighted_losses_on_three_layers(method):
    job = tiny_job(method=method)
    batch, scores, result = first_step(job)
    counts = job.objective.class_counts
    margins = 0.5 * (counts.min() / counts) ** 0.25 * (method == "ldam")
    expected = F.cross_entropy(
        scores - F.one_hot(batch.target, len(counts)) * margins, batch.target, reduction="none"
    )
    torch.testing.assert_close(result.losses[:, 0], expected)
    assert result.weights.eq(1).all() and result.meta_loss is None
    assert sum(isinstance(module, torch.nn.Linear) for module in job.reweighter.model.head.modules()) == 3


def test_data_parameters_follow_their_gradient_and_divide_the_logits():
    job = tiny_job(method="dp")
    batch, logits, _ = first_step(job)
    slopes = logits.gather(1, batch.target[:, None])[:, 0] - (logits.softmax(1) * logits).sum(1)
    torch.testing.assert_close(job.objective.log_temperatures[batch.rows], -0.2 * slopes)
    batch, logits, result = first_step(job)
    expected = F.cross_entropy(logits / (-0.2 * slopes).exp()[:, None], batch.target, reduction="none")
    torch.testing.assert_close(result.losses[:, 0], expected)


def test_superloss_weights_minimise_its_objective():
    losses = torch.tensor([0.0, 0.1, 4.6, 4.7, 5.0, 5.2, 6.0, 17.4], dtype=torch.float64)
    weights = SuperLossWeights().double()(ItemFeatures(None, None, None, None, losses, None)).weights
    for excess, weight in zip((losses - losses.mean()).tolist(), weights.tolist(), strict=True):
        best = optimize.minimize_scalar(lambda s, e=excess: e * s + math.log(s) ** 2, bounds=(1e-3, math.e))
        assert weight == pytest.approx(best.x, abs=2e-3)


def test_crt_retrains_only_the_last_layer_on_balanced_batches():
    first = tiny_job(method="crt", rows=400)
    train(first, 2)
    model, (examples, names) = first.reweighter.model, demo_examples(400)
    job = RetrainJob(model, examples, names, first.recipe, StepOptions(batch_size=32))
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    train(job, 3)
    moved = {name for name, parameter in model.named_parameters() if not parameter.equal(before[name])}
    assert moved == {"head.last.weight", "head.last.bias"}
    drawn = np.bincount(examples.targets[np.concatenate([job.batch_rows(step) for step in range(300)])])
    assert drawn.max() < 1.4 * drawn.min()


@pytest.mark.parametrize(
    ("method", "has_meta_gradient", "has_priors"),
    [
        ("pgmwn-ce", True, True),
        ("mwnet-ce", True, False),
        ("mwnet-ldam", True, False),
        ("pgmwn-ldam:no-priors", True, False),
        ("pgmwn-ldam:no-meta-gradient", False, True),
        ("pgmwn-ldam:no-meta-gradient:no-priors", False, False),
    ],
)
def test_what_trains_the_weight_net(method, has_meta_gradient, has_priors):
    job = tiny_job(method=method)
    net = job.reweighter.weight_net
    before = flat(net.parameters())
    result = first_step(job)[2]
    assert (result.meta_loss is not None) == has_meta_gradient
    assert (net(result.features).penalty is not None) == has_priors
    assert (not flat(net.parameters()).equal(before)) == (has_meta_gradient or has_priors)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(method, each_device):
    losses, loop = train(
        tiny_job(method=method, device=each_device, encoder_rate=3e-3, head_rate=3e-3), 6, 48, 6
    )
    assert losses[-1] < 0.8 * losses[0]
    assert loop.runner.use_graphs == (each_device.type == "cuda")


def test_an_unknown_method_or_switch_lists_the_known_ones():
    with pytest.raises(UserError, match=r"'svm'.*pgmwn-ldam"):
        choose_recipe(method="svm")
    with pytest.raises(UserError, match=r"'fast'.*no-priors"):
        choose_recipe(method="ce:fast")


def test_learned_weights_fall_with_distance_and_frequency_and_do_not_collapse():
    job, (examples, _) = (
        tiny_job(rows=1200, batch_size=32, encoder_rate=3e-3, word_rate=1e-2),
        demo_examples(1200),
    )
    train(job, *[job.steps_per_epoch] * 6)
    weights = audit_labels(
        TrainedModel(job.reweighter.model, TOKENIZER, None), job, examples, np.arange(1200)
    )[0].weights
    distances, sizes = (
        -(job.objective.history.margin_sums / job.objective.history.visits.clamp_min(1)).numpy(),
        np.bincount(examples.targets)[examples.targets],
    )
    slopes = np.linalg.lstsq(
        np.stack([distances, np.log(sizes), np.ones(1200)], axis=1), weights, rcond=None
    )[0]
    assert slopes[0] < -0.03 and slopes[1] < -0.01  # each with the other held equal
    assert weights.std() > 0.1 and 0.3 < weights.mean() < 0.95
    demo = demo_catalogue()
    shirts = [row for row, title in enumerate(demo.titles) if "t-shirt" in title or " tee" in title]
    assert roc_auc_score([demo.labels[row] == "T-Shirts" for row in shirts], weights[shirts]) > 0.95


@pytest.fixture(params=["all rows", "a sample"])
def all_rows_or_a_sample(request, monkeypatch):
    if request.param == "a sample":
        monkeypatch.setattr(ngram_fitting, "_ALL_PAIRS", 0)
        monkeypatch.setattr(ngram_fitting, "_FEWEST_SAMPLED", 200)


@pytest.mark.usefixtures("all_rows_or_a_sample")
def test_ngram_model_learns_the_catalogue():
    examples, _ = demo_examples(1200)
    training, held_out = examples.select(np.arange(1000)), examples.select(np.arange(1000, 1200))
    model, _ = ngram_fitting.fit_ngrams(
        training.tokens, training.targets, np.ones(1000), training.targets[:, None], seed=0
    )
    assert np.mean(model.scores(held_out.tokens).argmax(1) == held_out.targets) > 0.7
    assert np.isfinite(model.scores(tokenize(TOKENIZER, ["", "unheard-of"], 64))).all()


def test_several_processes_fit_the_same_ngram_model_as_one(monkeypatch):
    examples, _ = demo_examples(300)
    models = []
    for processes in (1, 2):
        monkeypatch.setattr(ngram_fitting, "_processes", lambda pairs, processes=processes: processes)
        problem = examples.tokens, examples.targets, np.linspace(0.5, 1, 300), examples.targets[:, None]
        models.append(ngram_fitting.fit_ngrams(*problem, seed=0)[0].to_arrays())
    np.testing.assert_equal(*models)


@pytest.mark.usefixtures("all_rows_or_a_sample")
def test_a_left_out_score_does_not_vouch_for_a_label_that_the_svm_has_memorised():
    examples, names = demo_examples(1000)
    is_flipped = np.arange(1000) % 10 == 0
    labels = (examples.targets + is_flipped) % len(names)
    model, left_out = ngram_fitting.fit_ngrams(
        examples.tokens, labels, np.ones(1000), labels[:, None], seed=0
    )
    learned = model.scores(examples.tokens)[np.arange(1000), labels]
    assert roc_auc_score(is_flipped, -left_out) > max(roc_auc_score(is_flipped, -learned) + 0.03, 0.8)


@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.7, 1]), st.floats(-2, 2)), min_size=1, max_size=30))
def test_a_second_opinion_ranks_equal_suspects_and_leaves_reviewed_rows_alone(rows):
    suspicions, scores = np.array(rows, dtype=float).T
    audit = Audit(np.ones(len(rows)), suspicions, np.zeros(len(rows)))
    found = audit.with_second_opinion(np.arange(len(rows)), scores).suspicions
    assert np.array_equal(found == 0, suspicions == 0) and set(found) <= set(suspicions)
    is_worse = (suspicions[:, None] >= suspicions) & (scores[:, None] <= scores)
    assert (found[:, None] >= found)[is_worse].all()


def test_a_second_opinion_can_overturn_the_first():
    audit = Audit(np.ones(3), np.array([0.4, 0.6, 0.9]), np.zeros(3))
    assert audit.with_second_opinion(np.arange(2), np.array([-1, 1])).suspicions.tolist() == [0.6, 0.4, 0.9]
