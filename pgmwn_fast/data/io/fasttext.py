"""Reads fastText's training files, in which each line is a text with its `__label__` words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pgmwn_fast.data.io.source import Content, Source

LABEL_WORD = re.compile(r"(?<!\S)__label__(\S+)(?:\s,(?=\s))?")
_LABEL_BEFORE_COMMA = re.compile(r"(?<!\S)__label__([^\s,]+),?")


def read_fasttext(source: Source) -> Content:
    # A file that was written as CSV has a comma after every label. In others, a comma may be part of a name.
    words = LABEL_WORD.findall(source.head)
    is_csv = sum("," in word for word in words) > 0.9 * len(words)
    label_word = _LABEL_BEFORE_COMMA if is_csv else LABEL_WORD
    line_end = "\n" if "\n" in source.head else "\r"  # to fastText, any other carriage return is a space

    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        for line in source.lines(line_end):
            if not line.isspace():
                line = line.lstrip("\ufeff").replace(",__label__", ", __label__")
                labels = [label.rstrip(",") for label in label_word.findall(line)]
                label = [[label] for label in labels] if len(labels) > 1 else "".join(labels)
                record = label_word.sub("", line).strip(), label
                yield [record[column] for column in columns]

    return Content(["text", "label"], records, f"fastText, {source.encoding.removesuffix('-sig')}")
