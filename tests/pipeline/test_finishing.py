import numpy as np

from pgmwn_fast.config import TrainConfig
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.methods.categorize import Examples
from pgmwn_fast.models.saved import ModelCard, TrainedModel
from pgmwn_fast.pipeline import fitting
from pgmwn_fast.pipeline.finishing import add_ngrams, finish
from tests.tiny import TOKENIZER, demo_examples, tiny_job

CARD = ModelCard("cosine", "mean", 64, Reading(), [])


def test_held_out_rows_are_encoded_once_and_never_tokenised_again(encoder):
    trained = fitting.train(TrainConfig(encoder=str(encoder), max_steps=1), Inputs(demo_catalogue(300)))
    encoded = []
    trained.model.classifier.encoder.register_forward_hook(lambda _, inputs, rows: encoded.append(len(rows)))
    trained.model.tokenizer = None
    result = finish(trained)
    assert sum(encoded) == len(result.valid.data) + len(result.test.data) > 0


def test_the_ngram_model_follows_the_trusted_of_two_labels_and_knows_the_names():
    job, (examples, names) = tiny_job(), demo_examples(48)
    twice = np.r_[0, 0, 2:48]
    targets = examples.targets[twice]
    targets[1] = (targets[0] + 1) % len(names)
    targets[2 : 2 + len(names)] = np.arange(len(names))
    for suspect in (0, 1):
        model = TrainedModel(job.reweighter.model, TOKENIZER, CARD)
        weights = np.where(np.arange(48) == suspect, 0.0, 1.0)
        past = job.objective.history.past()
        add_ngrams(model, Examples(examples.tokens.select(twice), targets), names, weights, past, seed=0)
        assert model.ngrams.scores(examples.tokens.select(twice[:1])).argmax() == targets[1 - suspect]
    assert (model.ngrams.scores(names).argmax(1) == np.arange(len(names))).all()
