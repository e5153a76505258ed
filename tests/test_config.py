import pickle

import pytest

from pgmwn_fast import Categorizer
from pgmwn_fast.config import TrainConfig
from tests.runs import metrics_of


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_tokens": 513}, "max_tokens must be at most 512, not 513"),
        ({"ema": float("nan")}, "ema must be at least 0"),
        ({"average_best": [1.0, 0.0]}, "average_best must be above 0"),
        ({"recipe": "best"}, "recipe must be one of default, paper"),
        ({"method": "ce:ema", "swa": "constant"}, "choose one"),
    ],
)
def test_a_wrong_value_is_refused_by_its_python_name(values, message):
    with pytest.raises(ValueError, match=message) as caught:
        TrainConfig(**values)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as a grid search's workers do


def test_options_change_the_recipe_of_the_method():
    recipe = TrainConfig(
        learning_rate=3e-4, meta_every=2, awp=0.0, method="pgmwn-ce:awp", epochs=9
    ).chosen_recipe
    assert (recipe.encoder_rate, recipe.head_rate, recipe.meta_every, recipe.awp) == (3e-4, 2e-3, 2, 0)
    assert TrainConfig(method="ce", meta_every=2).chosen_recipe.meta_every == 0


def test_the_estimator_has_the_documented_parameters():
    documented = """encoder method recipe epochs max_steps batch_size learning_rate max_tokens meta_every simcse_steps
        micro_batch_size init_from amp int8 device random_state text_columns descriptions verbose task query_column"""
    assert set(Categorizer().get_params()) == set(documented.split())
    assert repr(Categorizer("folder", epochs=2)) == "Categorizer(encoder='folder', epochs=2)"


def test_metrics_keep_the_keys_of_their_settings(trained):
    released = """recipe encoder epochs max_steps simcse_steps batch_size micro_batch_size max_tokens seed amp device
        cuda_graphs show_progress checkpoint_seconds tensorboard init_from"""
    assert set(metrics_of(trained)["settings"]) >= set(released.split())
