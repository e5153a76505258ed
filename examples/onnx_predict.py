"""Categorizes titles with a folder from `pgmwn-fast export`. It needs numpy, onnxruntime and tokenizers, and no torch.

python examples/onnx_predict.py FOLDER [--min-precision P] < titles.txt

For a model of several text columns, put the others after the title, with tabs between.
"""

import argparse
import html
import json
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def encoded(tokenizer, texts):
    """Returns the token ids and their mask, each [texts, tokens]."""
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
    return ids, np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)


class OnnxCategorizer:
    def __init__(self, folder):
        self.serving = json.loads(Path(folder, "serving.json").read_text(encoding="utf-8"))
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.details = self.serving.get("details")
        if self.details:
            self.detail_tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
            self.detail_tokenizer.enable_truncation(self.details["tokens"])
        self.session = onnxruntime.InferenceSession(
            Path(folder, "model.onnx"), providers=["CPUExecutionProvider"]
        )

    def plain(self, title):
        """As in training: no HTML, and accents in one form."""
        text = html.unescape(html.unescape(title.strip()[: self.serving["characters_to_clean"]]))
        if "<" in text:
            text = " ".join(re.sub(self.serving["markup"], " ", text).split())
        return unicodedata.normalize("NFC", text)

    def divided(self, title, others):
        """Returns the title, filled up if it is short, and the other columns as one text."""
        title, *others = (
            text if any(map(str.isalnum, text)) else "" for text in map(self.plain, [title, *others])
        )
        details = " ".join(sorted((text[: self.details["characters"]] for text in others if text), key=len))
        is_short = len(title) < self.details["short_characters"]
        room = self.details["filled_characters"] - len(title) if is_short else 0
        filling = details if len(details) <= room else details[:room].rsplit(" ", 1)[0]
        return f"{title} {filling}".strip(), details

    def probabilities(self, texts, details=None):
        """[titles, categories], calibrated."""
        texts = [text[: self.serving["max_characters"]] for text in texts]
        inputs = dict(zip(["input_ids", "attention_mask"], encoded(self.tokenizer, texts), strict=True))
        if self.details:
            details = details or [""] * len(texts)
            ids, mask = encoded(self.detail_tokenizer, details)
            inputs.update(detail_ids=ids, detail_mask=mask * np.array([[bool(text)] for text in details]))
        return self.session.run(None, inputs)[0]

    def categorize(self, title, min_precision=0.9, others=()):
        text, details = (
            self.divided(title, others) if self.details else (self.plain(" ".join([title, *others])), "")
        )
        if not any(map(str.isalnum, text)):
            return {"predicted_category": None, "confidence": None, "needs_review": True}
        (probabilities,) = self.probabilities([text], [details])
        confidence, limits = round(float(probabilities.max()), 4), self.serving["confidence_limits"].items()
        return {
            "predicted_category": self.serving["categories"][probabilities.argmax()],
            "confidence": confidence,
            "needs_review": not any(
                float(reached) >= min_precision and confidence >= limit for reached, limit in limits
            ),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--min-precision", type=float, default=0.9)
    arguments = parser.parse_args()
    model = OnnxCategorizer(arguments.folder)
    for line in sys.stdin:
        title, *others = line.split("\t")
        print(json.dumps(model.categorize(title, arguments.min_precision, others)), flush=True)
