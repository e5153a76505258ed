import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import category_indices, category_names
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.packing import MAX_LINE_COUNTS, Packer, to_common_size
from pgmwn_fast.data.splitting import split_rows
from pgmwn_fast.data.tokens import Tokens, tokenize
from tests.tiny import TOKENIZER


def numbered_tokens(lengths):
    lengths = np.array(lengths)
    return Tokens.of(np.arange(1, lengths.sum() + 1, dtype=np.int32), lengths)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=40), st.sampled_from(["padded", "lines", "flat"]))
def test_packing_keeps_each_title_whole_and_on_one_line(lengths, layout):
    tokens = numbered_tokens(lengths)
    packer = Packer.fitting([tokens], layout)
    counts = packer.line_counts(tokens, len(lengths))
    (batch,) = to_common_size([packer.pack(tokens)], counts)
    ids, positions, owner = batch.grid.numpy()
    assert len(counts) <= MAX_LINE_COUNTS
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


@given(
    st.lists(st.tuples(st.text("abAB1 -", max_size=4), st.integers(0, 4)), min_size=1, max_size=80),
    st.integers(0, 9),
)
def test_split_keeps_twins_together_and_every_category_in_training(rows, seed):
    titles, targets = ["x" + title for title, _ in rows], np.array([target for _, target in rows])
    parts = split_rows(titles, targets, [0.2, 0.2], seed)
    assert sorted(np.concatenate(parts)) == list(range(len(rows)))
    assert set(targets[parts[0]]) == set(targets)
    letters = [{"".join(filter(str.isalpha, titles[row].lower())) for row in part} for part in parts]
    assert sum(map(len, letters)) == len(set.union(*letters))


def test_split_follows_the_seed_and_the_category_sizes():
    demo = demo_catalogue()
    targets = category_indices(demo.labels, category_names(demo.labels))
    first, again, other = (split_rows(demo.titles, targets, [0.1], seed)[1] for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert np.abs(np.bincount(targets[first], minlength=24) - 0.1 * np.bincount(targets)).max() <= 2
