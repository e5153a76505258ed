"""What a run takes from the sample of rows that it embeds before training."""

from dataclasses import replace

import numpy as np

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.pipeline import finishing, fitting
from pgmwn_fast.pipeline.reviewing import ReviewQueue
from pgmwn_fast.pipeline.survey import Survey


def trained_briefly(encoder, data):
    return fitting.train(TrainConfig(encoder=str(encoder), max_steps=1, show_progress=False), Inputs(data))


def test_the_sample_has_rows_of_every_category(encoder):
    trained = trained_briefly(encoder, demo_catalogue(600))
    splits = trained.splits
    rows = Survey(trained.model.classifier, splits, seed=0).sample(20)
    sizes = np.bincount(splits.data.targets[splits.training_rows])
    assert (np.bincount(splits.data.targets[rows]) >= sizes.clip(max=4)).all() and len(rows) < 20 + 4 * len(
        sizes
    )


def test_the_queue_favours_rows_whose_label_the_names_contradict(encoder):
    result = finishing.finish(trained_briefly(encoder, demo_catalogue(600)))
    candidates = result.candidates
    is_rare = candidates.labels == np.bincount(candidates.labels).argsort()[10]

    def first_place(doubts):
        queue = ReviewQueue(replace(result, candidates=candidates._replace(doubts=doubts))).rows
        return np.isin(queue, candidates.rows[is_rare]).argmax()

    assert first_place(1.0 * is_rare) < first_place(1.0 * ~is_rare)


def test_the_ngram_model_learns_the_suggestion_for_a_label_that_has_no_weight(encoder):
    trained = trained_briefly(encoder, demo_catalogue(300))
    data = trained.splits.data
    is_commonest = data.targets == np.bincount(data.targets).argmax()
    audit = trained.audit._replace(suggestions=np.where(is_commonest, 1, data.targets))
    for weight, visits, expected in ((0.05, 3, True), (0.9, 3, False), (0.09, 1, False)):
        trained.past.visits[:] = visits
        judged = finishing.complete(
            replace(trained, audit=audit, weights=np.where(is_commonest, weight, 1)), np.arange(300)
        )
        chosen = trained.model.ngrams.scores(data.tokens.select(is_commonest)).argmax(1)
        assert (np.median(chosen) == 1) == expected
        assert (judged.suspicions != audit.suspicions).any() == expected


def test_a_few_rows_with_no_weight_keep_their_labels(encoder):
    trained = trained_briefly(encoder, demo_catalogue(300))
    data, is_rare = trained.splits.data, trained.splits.data.targets == 1
    trained.past.visits[:], scores = 3, []
    for suggestions in (data.targets, np.where(is_rare, 0, data.targets)):
        changed = replace(trained, audit=trained.audit._replace(suggestions=suggestions))
        finishing.complete(replace(changed, weights=np.where(is_rare, 0.05, 1)), np.arange(300))
        scores.append(trained.model.ngrams.scores(data.tokens))
    assert is_rare.any() and np.array_equal(*scores)
