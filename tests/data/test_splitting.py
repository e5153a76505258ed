import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmwn_fast.data.catalogue import catalogue_of, category_indices, category_names
from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.data.splitting import Inputs, split_rows

rows = st.lists(
    st.tuples(st.text("abcABé1 -", max_size=5), st.integers(0, 4), st.sampled_from(["", "", *"pqrstuvwxyz"])),
    min_size=1,
    max_size=60,
)


def sides(rows, seed, use_groups=False, pinned=()):
    titles, targets, groups = zip(*rows, strict=True)
    parts = split_rows(
        ["x" + title for title in titles],
        np.array(targets),
        [0.3, 0.3],
        seed,
        pinned,
        groups if use_groups else None,
    )
    assert sorted(np.concatenate(parts)) == list(range(len(rows)))
    return [next(side for side, part in enumerate(parts) if row in part) for row in range(len(rows))]


@settings(max_examples=100)
@given(rows, st.integers(0, 9), st.booleans())
def test_twins_and_groups_share_a_side_and_every_category_trains(rows, seed, use_groups):
    side_of, trained = {}, set()
    for (title, target, group), side in zip(rows, sides(rows, seed, use_groups), strict=True):
        assert side_of.setdefault("".join(filter(str.isalpha, title.lower())), side) == side
        assert not (use_groups and group) or side_of.setdefault(("group", group), side) == side
        trained |= {target} if side == 0 else set()
    assert trained == {target for _, target, _ in rows}


@settings(max_examples=100)
@given(rows, rows, st.integers(0, 9), st.booleans())
def test_as_a_file_grows_a_row_can_only_move_into_training(old, new, seed, use_groups):
    before, after = sides(old, seed, use_groups), sides(old + new, seed, use_groups)
    assert all(later in (earlier, 0) for earlier, later in zip(before, after, strict=False))


def test_reordering_and_relabelling_move_only_first_rows_of_categories():
    demo = demo_catalogue()
    targets = category_indices(demo.labels, category_names(demo.labels))
    held_out = {demo.titles[row] for row in split_rows(demo.titles, targets, [0.1], 0)[1]}
    titles = demo.titles[::-1]
    again = {titles[row] for row in split_rows(titles, targets, [0.1], 0)[1]}
    first_rows = np.unique(targets, return_index=True)[1]
    assert len(held_out) > 80
    assert held_out ^ again <= {order[row] for order in (titles, demo.titles) for row in first_rows}


def test_each_category_gives_about_its_share_and_the_seed_chooses_the_rows():
    generator = np.random.default_rng(0)
    titles = ["".join(word) for word in generator.choice(list("abcdefghij"), (20_000, 12))]
    targets = generator.zipf(1.5, len(titles)).clip(max=50) - 1
    first, again, other = (split_rows(titles, targets, [0.1], seed)[1] for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    sizes = np.bincount(targets)
    assert (np.abs(np.bincount(targets[first], minlength=50) - 0.1 * sizes) < 4 * np.sqrt(0.09 * sizes)).all()


def test_trusted_titles_are_never_held_out_and_a_test_file_leaves_validation_alone():
    demo = demo_catalogue()
    _, valid, test = Inputs(demo).split(0)
    assert Inputs(demo, test=test).split(0)[1] == valid
    trusted = catalogue_of([title.upper() + " 2" for title in valid.titles], valid.labels)
    assert len(Inputs(demo, trusted=trusted).split(0)[1]) == 0 < len(valid)
