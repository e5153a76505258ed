"""Fits what turns a trained classifier's scores into predictions."""

from dataclasses import replace

from pgmwn_fast.models.saved import TrainedModel
from pgmwn_fast.tasks.categorize import CategorizeJob, Examples
from pgmwn_fast.tasks.ngram_fitting import fit_ngrams


def fit_decision(model: TrainedModel, job: CategorizeJob, training: Examples, valid: Examples) -> None:
    if job.recipe.ngram_weight:
        rivals = job.objective.history.likeliest_categories(training.targets)
        model.ngrams = fit_ngrams(training.tokens, training.targets, rivals, job.seed)
        model.card = replace(model.card, ngram_weight=job.recipe.ngram_weight)
