"""The saved model learns the rows that were held out, and its scores still come from rows that it had not seen."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from pgmwn_fast import Categorizer
from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.catalogue import catalogue_of, category_indices
from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.inference.acceptance import is_accepted, min_confidence
from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.models.weight_change import WeightChange, copy_weights
from pgmwn_fast.pipeline import comparing, writers
from pgmwn_fast.pipeline.fitting import fit
from tests.tiny import TOKENIZER, tiny_job

WORDS = sorted(word for word in TOKENIZER.get_vocab() if word.isalpha())


def config_of(encoder, **options):
    return TrainConfig(encoder=str(encoder), learning_rate=3e-3, show_progress=False, **options)


def accuracy(result, data):
    targets = category_indices(data.labels, result.predictor.card.categories)
    return np.mean(result.predictor.answers(data.texts).categories == targets)


@pytest.fixture(scope="module")
def riddle():
    """Rows whose labels can be memorised, and cannot be guessed."""
    generator = np.random.default_rng(0)
    titles = [" ".join(words) for words in generator.choice(WORDS, (300, 6))]
    return catalogue_of(titles, generator.choice(["Mugs", "Tents", "Socks", "Lamps"], 300).tolist())


@pytest.fixture(scope="module")
def first(riddle, encoder, tmp_path_factory):
    result, folder = fit(config_of(encoder, epochs=6), Inputs(riddle)), tmp_path_factory.mktemp("first")
    writers.write_result(folder, result)
    return result, folder


def test_the_model_knows_its_held_out_rows_and_the_score_does_not(first, riddle):
    result, folder = first
    assert accuracy(result, riddle.select(result.splits.held_out_rows)) > 0.75
    low, high = result.metrics["new_rows"]["intervals"]["test"]["micro_accuracy"]
    assert low < 0.25 < high < 0.5
    assert min_confidence(result.predictor.card.confidence_limits, 0.8) == np.inf
    assert result.metrics["held_out_steps"] <= 0.25 * result.metrics["train_steps"]
    assert f"{low:.1%} to {high:.1%}" in (folder / "report.html").read_text()


def test_a_model_with_no_ngrams_learns_a_reviewed_held_out_row(riddle, encoder):
    rows = Inputs(riddle).held_out_rows(Inputs(riddle).split(0).valid)
    data = replace(riddle, reviewed=np.isin(np.arange(len(riddle)), rows).tolist())
    result = fit(config_of(encoder, epochs=12, meta_every=8, method="pgmwn-ldam:no-ngrams"), Inputs(data))
    assert accuracy(result, data.select(rows)) > result.metrics["valid"]["micro_accuracy"] + 0.25


def test_warm_starts_with_no_new_rows_keep_honest_scores_and_what_was_learned(
    first, riddle, encoder, tmp_path
):
    result, start = first
    held_out = riddle.select(result.splits.held_out_rows)
    for name in ("second", "third"):
        warm = fit(TrainConfig(init_from=start, max_steps=2, learning_rate=1e-5), Inputs(riddle))
        assert warm.metrics["test"] == pytest.approx(result.metrics["test"], abs=0.04)
        assert warm.predictor.card.confidence_limits and warm.metrics["held_out_steps"] == 0
        assert accuracy(warm, held_out) > accuracy(result, held_out) - 0.08
        start = tmp_path / name
        warm.predictor.model.save(start)


def test_a_warm_start_scores_the_weights_that_never_saw_the_held_out_rows(first, riddle, encoder, tmp_path):
    """Also after the categories have changed."""
    result, folder = first
    Categorizer.load(folder).remove_categories(["Lamps"]).add_categories(["Bags"]).save(tmp_path / "changed")
    changed = TrainedModel.load(tmp_path / "changed", torch.device("cpu"))
    changed.held_out_change.undo(changed.classifier)
    _, valid, test = Inputs(riddle).split(0)
    never = fit(config_of(encoder, epochs=6), Inputs(riddle.select(result.splits.training_rows), valid, test))
    assert never.predictor.card.categories[0] == "Lamps" and changed.card.categories[-1] == "Bags"
    found, expected = (
        copy_weights(model.classifier, result.splits.token_ids())
        for model in (changed, never.predictor.model)
    )
    for name in found.keys() - {"head.shift"}:
        pair = (
            (found[name][:-1], expected[name][1:])
            if name.startswith("head.")
            else (found[name], expected[name])
        )
        torch.testing.assert_close(*pair, atol=1e-4, rtol=0)


def test_a_change_is_undone_once_in_tied_weights():
    classifier, token_ids = tiny_job(family="t5").reweighter.model, np.array([4, 7])
    before = copy_weights(classifier, token_ids)
    classifier.encoder.word_table().data[token_ids] += 0.5
    WeightChange.since(before, classifier, token_ids).undo(classifier)
    torch.testing.assert_close(copy_weights(classifier, token_ids), before)


def test_rows_that_a_start_has_learned_for_good_are_not_scored_later(first, riddle, encoder, tmp_path):
    other = catalogue_of(["mug"], ["Mugs"])
    given = fit(config_of(encoder, init_from=first[1], max_steps=1), Inputs(riddle.select(range(100)), other))
    given.predictor.model.save(tmp_path)
    assert fit(config_of(encoder, init_from=tmp_path, max_steps=1), Inputs(riddle)).metrics["test"] is None


def test_given_test_rows_are_never_learned_and_score_the_saved_model(riddle, encoder):
    data, test = riddle.select(range(200)), riddle.select(range(200, 300))
    result = fit(config_of(encoder, epochs=3), Inputs(data, test=test))
    assert sorted(result.splits.learned_rows) == list(range(200))
    assert result.metrics["test"]["micro_accuracy"] == accuracy(result, test) < 0.4
    assert list(result.metrics["new_rows"]["intervals"]) == ["valid"]


def test_rows_that_a_split_column_marks_are_never_learned(encoder):
    pairs = demo_pairs(200)
    pairs = replace(pairs, parts=["train"] * 160 + ["test"] * 40)
    result = fit(config_of(encoder, task="relevance", max_steps=2), Inputs(pairs))
    assert len(result.splits.held_out_rows) and sorted(result.splits.learned_rows) == list(range(160))


def test_scores_and_limits_hold_where_new_rows_bring_new_categories(encoder):
    """A quarter of the products have a category of their own, and look like those of a small one."""
    demo, generator, numbers = demo_catalogue(1200), np.random.default_rng(0), itertools.count()
    labels = [f"{label} {next(numbers)}" if generator.random() < 0.25 else label for label in demo.labels]
    data, new = catalogue_of(demo.titles[:600], labels[:600]), catalogue_of(demo.titles[600:], labels[600:])
    result = fit(config_of(encoder, epochs=3), Inputs(data))
    assert result.metrics["new_rows"]["unseen_category_share"] == pytest.approx(0.25, abs=0.04)
    assert result.metrics["test"]["micro_accuracy"] == pytest.approx(accuracy(result, new), abs=0.06)
    limit = min_confidence(result.predictor.card.confidence_limits, 0.7)
    accepted = np.flatnonzero(is_accepted(result.predictor.answers(new.texts).confidences, limit))
    assert not len(accepted) or accuracy(result, new.select(accepted)) > 0.67
    assert comparing._svm_metrics(Inputs(data), 0)["test"]["micro_accuracy"] < accuracy(result, new) + 0.06


def test_longer_training_keeps_the_audit_and_does_not_memorise_wrong_labels(encoder):
    demo = demo_catalogue(900)
    data, new = demo.select(range(300)), demo.select(range(300, 900))
    short, long = (fit(config_of(encoder, batch_size=128, epochs=n), Inputs(data)) for n in (None, 100))
    assert len(long.metrics["epochs"]) == long.metrics["best_epoch"] == 100
    assert (
        long.metrics["train_steps"] == long.metrics["epochs"][-1]["step"] == 5 * short.metrics["train_steps"]
    )
    assert long.audit.suspicions.tolist() == short.audit.suspicions.tolist()
    suspects = data.select(short.audit.most_suspect_first()[:20])
    assert accuracy(long, suspects) <= accuracy(short, suspects) + 0.1
    assert accuracy(long, new) > accuracy(short, new) - 0.02
