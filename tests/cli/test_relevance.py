import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, ndcg_score, roc_auc_score

from pgmwn_fast import Categorizer, compare, evaluate, predict, train
from pgmwn_fast.data.demo import demo_pairs
from tests.runs import run
from tests.tiny import save_tiny_encoder

LABELS = ["Exact", "Irrelevant", "Substitute"]
PROBABILITIES = [f"probability_{label}" for label in LABELS]


@pytest.fixture(scope="module")
def pairs():
    """Every tenth label is wrong."""
    demo = demo_pairs()
    demo.labels[::10] = ["Irrelevant" if label == "Exact" else "Exact" for label in demo.labels[::10]]
    columns = {"query": demo.queries, "product_title": demo.titles, "esci_label": demo.labels}
    return pd.DataFrame(columns).assign(
        product_locale=["us", "es", "us", "jp"] * 300, product_id=lambda f: "B" + f.index.astype(str)
    )


def saved(frame, path):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return path


def fit(data, encoder, out, *options):
    assert (
        run(train, "--task", "relevance", "--data", data, "--encoder", encoder, "--out", out, *options) == 0
    )
    return json.loads((out / "metrics.json").read_text())


@pytest.fixture(scope="module")
def file(pairs, tmp_path_factory):
    return saved(pairs, tmp_path_factory.mktemp("pairs") / "pairs.csv")


@pytest.fixture(scope="module")
def ranker(file, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranker")
    fit(file, encoder, out, "--learning-rate", 1e-3, "--epochs", 4)
    return out


@pytest.fixture(scope="module")
def weak_ranker(pairs, encoder, tmp_path_factory):
    """Its labels are letters."""
    folder = tmp_path_factory.mktemp("weak")
    lettered = saved(pairs.assign(esci_label=pairs.esci_label.str[0]), folder / "pairs.csv")
    fit(lettered, encoder, folder / "run", "--max-steps", 2)
    return folder / "run"


def predicted(tmp_path, data, *options):
    assert run(predict, "--data", data, "--out", tmp_path / "out.csv", "--overwrite", *options) == 0
    return pd.read_csv(tmp_path / "out.csv")


def test_it_beats_the_commonest_label_and_audits_pairs(ranker, pairs):
    scores = json.loads((ranker / "metrics.json").read_text())["test"]
    assert scores["macro_f1"] > scores["commonest_label"]["macro_f1"] + 0.2
    assert sum(locale["rows"] for locale in scores["locales"].values()) == scores["rows"]
    audit = pd.read_csv(ranker / "label_audit.csv").sort_values("row")
    assert audit["query"].tolist() == pairs["query"].tolist()
    is_wrong = audit.row % 10 == 1
    assert roc_auc_score(is_wrong, audit.suspicion) > 0.85
    assert audit.weight[is_wrong].mean() < audit.weight[~is_wrong].mean() - 0.1
    assert "commonest label" in (ranker / "report.html").read_text(encoding="utf-8")


def test_predict_and_evaluate_agree_with_scikit_learn(ranker, file, pairs, tmp_path, capsys):
    rows = predicted(tmp_path, file, "--model", ranker)
    assert list(rows) == [*pairs, "predicted_label", "confidence", *PROBABILITIES, "score"]
    assert np.allclose(rows.score, rows[PROBABILITIES] @ [1, 0, 0.1], atol=1e-5)
    assert (rows[PROBABILITIES].idxmax(axis=1) == "probability_" + rows.predicted_label).all()

    capsys.readouterr()
    assert run(evaluate, "--model", ranker, "--data", file) == 0
    scores, spanish = json.loads(capsys.readouterr().out), rows[rows.product_locale == "es"]
    assert scores["locales"]["es"]["macro_f1"] == pytest.approx(
        f1_score(spanish.esci_label, spanish.predicted_label, average="macro")
    )
    rows["gain"] = rows.esci_label.map({"Exact": 1, "Substitute": 0.1, "Irrelevant": 0})
    lists = [part for _, part in rows.groupby(["query", "product_locale"]) if part.gain.nunique() > 1]
    assert scores["ranked_queries"] == len(lists) > 10
    assert scores["ndcg"] == pytest.approx(np.mean([ndcg_score([part.gain], [part.score]) for part in lists]))


def test_an_ensemble_weighs_the_models_that_have_a_rows_locale(ranker, weak_ranker, file, tmp_path):
    first = predicted(tmp_path, file, "--model", ranker)[PROBABILITIES].to_numpy()
    second = predicted(tmp_path, file, "--model", weak_ranker).filter(like="probability").to_numpy()
    both = predicted(
        tmp_path, file, "--model", ranker, weak_ranker, "--weights", 3, 1, "--locales", "all", "ES,jp"
    )
    expected = np.where(
        (both.product_locale == "us").to_numpy()[:, None], first, 0.75 * first + 0.25 * second
    )
    assert np.allclose(both[PROBABILITIES], expected, atol=1e-4)


def test_category_models_make_an_ensemble_too(trained, data, tmp_path):
    one, two = (predicted(tmp_path, data, "--model", *[trained] * count) for count in (1, 2))
    pd.testing.assert_frame_equal(one, two)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--locales", "us,es"], "no model has the locale 'jp'"),
        (["--weights", 1, 2], "one value per --model"),
        (["--weights", 0], "above 0"),
        (["--gains", 1, 2], "four numbers"),
        (["--gains", "Exact=1"], "Substitute"),
    ],
)
def test_bad_options_are_named(options, message, ranker, file, capsys):
    assert run(evaluate, "--model", ranker, "--data", file, *options) == 1
    assert message in capsys.readouterr().err


def test_any_labels_train_and_do_not_mix_with_others(ranker, trained, pairs, encoder, tmp_path, capsys):
    relabelled = pairs.rename(columns={"query": "asked"}).replace(
        {"Exact": "good", "Substitute": "fair", "Irrelevant": "fair"}
    )
    data = saved(relabelled, tmp_path / "own.csv")
    assert (
        fit(data, encoder, tmp_path / "run", "--max-steps", 2, "--query-column", "asked")["test"]["ndcg"]
        is None
    )
    assert "score" not in predicted(tmp_path, data, "--model", tmp_path / "run")
    rows = predicted(tmp_path, data, "--model", tmp_path / "run", "--gains", "good=2", "fair=0")
    assert np.allclose(rows.score, 2 * rows.probability_good, atol=1e-5)
    for other, message in ((tmp_path / "run", "different labels"), (trained, "another --task")):
        assert run(evaluate, "--model", ranker, other, "--data", data) == 1
        assert message in capsys.readouterr().err
    assert Categorizer.load(ranker).task == "relevance"


def test_the_official_pair_of_files_with_its_split(pairs, encoder, tmp_path, capsys):
    pairs = pairs[:200].assign(split=["train"] * 150 + ["test"] * 50)
    examples = saved(pairs.drop(columns="product_title"), tmp_path / "examples.parquet")
    known = pairs[["product_id", "product_locale", "product_title"]][2:]
    elsewhere = known.assign(product_locale="de", product_title="another text")
    products = ["--products", saved(pd.concat([elsewhere, known]), tmp_path / "products.parquet")]
    metrics = fit(examples, encoder, tmp_path / "run", "--max-steps", 2, *products)
    assert metrics["rows"] == {"read": 200, "used": 198, "skipped": 2} and metrics["test"]["rows"] == 50
    assert "2 rows name a product" in capsys.readouterr().err

    model = ["--model", tmp_path / "run"]
    assert run(evaluate, *model, "--data", examples, *products) == 0
    assert json.loads(capsys.readouterr().out) == metrics["test"]
    joined = predicted(tmp_path, examples, *model, *products)
    assert "product_title" not in joined and joined.score[:2].isna().all()
    assert np.allclose(
        joined.score[2:],
        predicted(tmp_path, saved(pairs, tmp_path / "flat.csv"), *model).score[2:],
        atol=1e-5,
    )
    assert run(evaluate, *model, "--data", examples) == 1
    assert "--products" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deberta-v2", ["--recipe", "paper"]),
        ("deberta-v2", ["--amp", "--method", "pgmwn-ce:awp:multi-dropout:label-smoothing:ema"]),
        ("xlm-roberta", ["--method", "crt:swa"]),
        ("albert", ["--method", "superloss"]),
    ],
)
def test_a_saved_model_scores_as_it_did_in_training(family, options, file, tmp_path, capsys):
    encoder = save_tiny_encoder(tmp_path / "encoder", family)
    metrics = fit(file, encoder, tmp_path / "run", "--max-steps", 4, "--test", file, *options)
    capsys.readouterr()
    assert run(evaluate, "--model", tmp_path / "run", "--data", file, *{"--amp"} & {*options}) == 0
    assert json.loads(capsys.readouterr().out) == metrics["test"]


def test_compare_runs_on_the_synthetic_pairs(encoder, tmp_path, capsys):
    options = ["--task", "relevance", "--encoder", encoder, "--max-steps", 2, "--out", tmp_path]
    assert run(compare, *options, "--methods", "ce:ema") == 0
    assert "ce:ema" in capsys.readouterr().out
