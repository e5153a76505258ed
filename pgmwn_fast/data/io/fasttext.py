"""Reads fastText's training files, in which each line is a text with its `__label__` words."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pgmwn_fast.data.io.source import Content, Source

LABEL_WORD = re.compile(r"(?<!\S)__label__(\S+)")


def read_fasttext(source: Source) -> Content:
    def records(columns: Sequence[int]) -> Iterator[list[Any]]:
        for line in source.lines(newline="\n"):  # to fastText, a carriage return is a space
            if not line.isspace():
                labels = LABEL_WORD.findall(line)
                label = [[label] for label in labels] if len(labels) > 1 else "".join(labels)
                record = LABEL_WORD.sub("", line).strip(), label
                yield [record[column] for column in columns]

    return Content(["text", "label"], records, f"fastText, {source.encoding.removesuffix('-sig')}")
