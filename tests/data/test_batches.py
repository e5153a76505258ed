import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.packing import Packer
from pgmwn_fast.data.tokens import Tokens, plain_text, tokenize
from tests.tiny import TOKENIZER


def numbered_tokens(lengths):
    lengths = np.array(lengths)
    return Tokens.of(np.arange(1, lengths.sum() + 1, dtype=np.int32), lengths)


@given(
    st.lists(st.integers(1, 64), min_size=1, max_size=40),
    st.sampled_from(["padded", "binned", "varlen"]),
    st.booleans(),
)
def test_packing_keeps_each_title_whole_and_in_one_bin(lengths, layout, for_graphs):
    tokens = numbered_tokens(lengths)
    packer = Packer.fitting([tokens], layout)
    batch = packer.pack_for_graphs([tokens])[0] if for_graphs and layout != "padded" else packer.pack(tokens)
    ids, positions, owner = batch.grid.numpy()
    for sample, (start, length) in enumerate(zip(tokens.starts, lengths, strict=True)):
        assert ids[owner == sample].tolist() == tokens.ids[start : start + length].tolist()
        assert positions[owner == sample].tolist() == list(range(length))
        assert (owner == sample).any(axis=1).sum() == 1
    assert (owner == len(lengths)).sum() == owner.size - sum(lengths)


def test_packing_wastes_little_on_titles_of_usual_lengths():
    generator, used, places = np.random.default_rng(0), 0, 0
    for _ in range(50):
        lengths = generator.gamma(5, 4, 32).astype(int).clip(3, 64)
        used, places = (
            used + lengths.sum(),
            places + Packer(64).pack(numbered_tokens(lengths)).grid[0].numel(),
        )
    assert used / places > 0.9


def test_entities_are_read_as_their_characters_and_long_text_is_cut():
    tokens = tokenize(TOKENIZER, ["chef&#39;s knife", "chef's knife", "mug " * 100_000], 16)
    assert tokens.ids[:6].tolist() == tokens.ids[6:12].tolist()
    assert tokens.lengths.tolist() == [6, 6, 16]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('<p class="a">Tea<br/>pot</p>', "Tea pot"),
        ("&lt;b&gt;Salt &amp;amp; pepper&lt;/b&gt;", "Salt & pepper"),
        ("<style>p {color: red}</style><!-- note -->Mug", "Mug"),
        ("Cable <USB-C>, <5 W, size <S or M>", "Cable <USB-C>, <5 W, size <S or M>"),
        ("Cafe\u0301", "Café"),
    ],
)
def test_the_model_reads_no_markup_but_keeps_a_sellers_brackets(cell, text):
    assert plain_text(cell) == text
    assert tokenize(TOKENIZER, [cell], 32).ids.tolist() == tokenize(TOKENIZER, [text], 32).ids.tolist()
