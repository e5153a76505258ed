"""Categorizes titles with a folder from `pgmwn-fast export`. It needs numpy, onnxruntime and tokenizers, and no torch.

python examples/onnx_predict.py FOLDER [--min-precision P] < titles.txt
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


class OnnxCategorizer:
    def __init__(self, folder):
        self.serving = json.loads(Path(folder, "serving.json").read_text(encoding="utf-8"))
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.session = onnxruntime.InferenceSession(
            Path(folder, "model.onnx"), providers=["CPUExecutionProvider"]
        )

    def plain(self, title):
        """As in training: no HTML, and accents in one form."""
        text = html.unescape(html.unescape(title.strip()[: self.serving["characters_to_clean"]]))
        if "<" in text:
            text = " ".join(re.sub(self.serving["markup"], " ", text).split())
        return unicodedata.normalize("NFC", text)[: self.serving["max_characters"]]

    def probabilities(self, texts):
        """[titles, categories], calibrated."""
        encodings = self.tokenizer.encode_batch(texts)
        inputs = {
            "input_ids": np.array([encoding.ids for encoding in encodings], dtype=np.int64),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64),
        }
        return self.session.run(None, inputs)[0]

    def categorize(self, title, min_precision=0.9):
        if not any(map(str.isalnum, text := self.plain(title))):
            return {"predicted_category": None, "confidence": None, "needs_review": True}
        (probabilities,) = self.probabilities([text])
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
        print(json.dumps(model.categorize(line, arguments.min_precision)), flush=True)
