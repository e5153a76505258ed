"""Scores the review loop on labels that are wrong in groups, beside its baselines.

    python -m benchmarks.review_loop FOLDER --out RUNS [--seeds 0 1 2] [--cases none queue ...]

FOLDER has train.csv and valid.csv with faulty labels, test.csv with true ones, and truth.csv, whose columns `id` and
`true_category` stand in for the reviewer. Runs that RUNS holds already are not repeated. The case `cleanlab` needs
that package.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict

from pgmwn_fast import train
from pgmwn_fast.data.labels import category_indices
from pgmwn_fast.data.texts import Texts
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.inference.predictor import Predictor
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import CosineHead
from pgmwn_fast.models.loading import load_encoder

REVIEWS = 300


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


class Cases:
    """Each public method is a case, and returns its figures."""

    def __init__(self, folder, out, seed):
        self._folder, self._out, self._seed = folder, out, seed
        self._train, self._test = read(folder / "train.csv"), read(folder / "test.csv")
        self._truth = read(folder / "truth.csv").set_index("id").true_category

    def _path(self, case):
        return self._out / f"{self._folder.name}-{case}-{self._seed}"

    def _run(self, case, *options, data=None):
        out = self._path(case)
        if not (out / "metrics.json").exists():
            files = ["--data", data or self._folder / "train.csv", "--out", out]
            files += ["--valid", self._folder / "valid.csv", "--test", self._folder / "test.csv"]
            started = time.perf_counter()
            assert train.main(list(map(str, [*files, "--amp", "--seed", self._seed, *options]))) == 0
            (out / "seconds").write_text(f"{time.perf_counter() - started:.0f}")
        metrics, audit = json.loads((out / "metrics.json").read_text()), read(out / "label_audit.csv")
        audit = audit[audit.reviewed_category == ""]
        is_wrong = audit.category.to_numpy() != self._truth[audit.id].to_numpy()
        return {
            "macro-F1": metrics["test"]["macro_f1"],
            "AUROC": roc_auc_score(is_wrong, audit.suspicion.astype(float)),
            "accuracy": metrics["test"]["micro_accuracy"],
            "estimated accuracy": metrics["estimated_true_accuracy"],
            "precision for 0.9": metrics["automatic_acceptance"][0]["precision"],
            "seconds": int((out / "seconds").read_text()),
        }

    def _reviewed(self, case, ids, *options, wrong_share=0.0):
        reviews, generator = self._truth[ids].to_numpy(copy=True), np.random.default_rng(self._seed)
        slips = generator.random(len(ids)) < wrong_share
        reviews[slips] = generator.choice(self._train.category.unique(), slips.sum())
        path = self._out / f"{self._path(case).name}.csv"
        pd.DataFrame({"id": list(ids), "reviewed_category": reviews}).to_csv(path, index=False)
        return self._run(case, "--corrections", path, *options)

    def _queue(self, count=REVIEWS):
        self.none()
        return read(self._path("none") / "review_queue.csv").id[:count]

    def _random_rows(self):
        return self._train.sample(REVIEWS, random_state=self._seed)

    def none(self):
        return self._run("none")

    def queue(self):
        return self._reviewed("queue", self._queue())

    def random(self):
        return self._reviewed("random", self._random_rows().id)

    def twenty(self):
        return self._reviewed("twenty", self._queue(20))

    def tenth_wrong(self):
        return self._reviewed("tenth_wrong", self._queue(), wrong_share=0.1)

    def warm(self):
        return self._reviewed("warm", self._queue(), "--init-from", self._path("none"))

    def meta_gradient(self):
        return self._reviewed("meta_gradient", self._queue(), "--meta-every", 8)

    def trusted_meta_batches(self):
        reviewed, path = (
            self._train.set_index("id").loc[self._queue()],
            self._out / f"{self._path('meta').name}.csv",
        )
        reviewed.assign(category=self._truth).to_csv(path)
        return self._reviewed("trusted_meta_batches", self._queue(), "--meta-data", path)

    def fine_tuned(self):
        """The model of `none`, fine-tuned on the queue's reviews alone (Zhu et al. 2023).

        In its favour, the true validation labels choose its rate, its epoch and whether it keeps the n-gram model.
        """
        reviewed = self._train.set_index("id").loc[self._queue()]
        valid, best = read(self._folder / "valid.csv"), (0.0, None)

        def score(predictor, rows, labels):
            chosen = predictor.answers(rows).categories
            return f1_score(
                category_indices(list(labels), predictor.card.categories), chosen, average="macro"
            )

        for rate in (5e-5, 1.5e-4):
            predictor = Predictor.load(self._path("none"), None, amp=True)
            model, ngrams = predictor.model, predictor.model.ngrams
            classifier, tokens = model.classifier, model.tokenize(list(reviewed.title))
            targets = category_indices(list(self._truth[reviewed.index]), model.card.categories)
            optimizer = torch.optim.AdamW(classifier.parameters(), rate)
            generator = np.random.default_rng(self._seed)
            for _ in range(3):  # of two epochs each
                classifier.train()
                order = np.concatenate([generator.permutation(REVIEWS) for _ in range(2)])
                for rows in np.array_split(order, len(order) // 32):
                    batch = classifier.packer(tokens).pack(tokens.select(rows)).to(classifier.device)
                    logits = classifier.head.scale * classifier(batch).scores
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(
                        logits.cpu(), torch.from_numpy(targets[rows])
                    ).backward()
                    optimizer.step()
                encoded = predictor.encode(Texts(list(valid.title)))
                for model.ngrams in (ngrams, None):
                    found = score(predictor, encoded, self._truth[valid.id])
                    if found > best[0]:
                        best = found, copy.deepcopy(classifier.state_dict()), model.ngrams
        _, state, model.ngrams = best
        classifier.load_state_dict(state)
        classifier.train()  # drops the weights that inference has prepared
        return {"macro-F1": score(predictor, Texts(list(self._test.title)), self._test.category)}

    def cleanlab(self):
        """Trains without the label model, and without the rows that cleanlab flags. It uses no reviews.

        Its probabilities are out of fold, from logistic regression on the pretrained embeddings.
        """
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores

        encoder, tokenizer = load_encoder("sentence-transformers/all-MiniLM-L6-v2", "mean")
        embeddings = Classifier(encoder, CosineHead(2, encoder.width)).embeddings(
            tokenize(tokenizer, list(self._train.title), 64)
        )
        labels, folds = pd.factorize(self._train.category)[0], KFold(5, shuffle=True, random_state=self._seed)
        vectors, regression = (
            torch.nn.functional.normalize(embeddings),
            LogisticRegression(C=10, max_iter=300),
        )
        probabilities = cross_val_predict(
            regression, vectors.numpy(), labels, cv=folds, method="predict_proba"
        )
        path = self._out / f"{self._path('cleanlab').name}.csv"
        self._train[~find_label_issues(labels, probabilities, n_jobs=1)].to_csv(path, index=False)
        figures = self._run("cleanlab", "--method", "pgmwn-ldam:no-label-model", data=path)
        is_wrong = self._train.category.to_numpy() != self._truth[self._train.id].to_numpy()
        auroc = roc_auc_score(is_wrong, -get_label_quality_scores(labels, probabilities))
        return {"macro-F1": figures["macro-F1"], "AUROC": auroc}


def main():
    names = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    found = {
        (case, seed): getattr(Cases(arguments.folder, arguments.out, seed), case)()
        for seed in arguments.seeds
        for case in arguments.cases
    }
    table = pd.DataFrame.from_dict(found, orient="index", dtype=float)
    print(table.groupby(level=0, sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
