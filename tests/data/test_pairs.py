import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.demo import demo_pairs
from pgmwn_fast.data.io.source import FileOptions
from pgmwn_fast.data.reading import Reading
from pgmwn_fast.data.relevance import in_one_spelling, label_gains
from pgmwn_fast.data.splitting import Inputs
from pgmwn_fast.data.tokens import ID_MASK, MARK_SHIFT, tokenize
from pgmwn_fast.errors import UserError
from pgmwn_fast.inference.ranking import mean_ndcg
from tests.tiny import TOKENIZER

PAIRS = Reading(has_queries=True)
words = st.lists(st.sampled_from(["mug", "tea", "cup", "red", "slim", "lamp"]), min_size=1, max_size=30)


def read(tmp_path, text, reading=PAIRS, products=None):
    (tmp_path / "pairs.csv").write_text(text)
    if products:
        (tmp_path / "products.csv").write_text(products)
    return read_catalogue(
        tmp_path / "pairs.csv", reading, FileOptions(products=products and tmp_path / "products.csv")
    )


def test_the_product_text_joins_the_details_that_there_are(tmp_path):
    text = "Description,Query,Color,Title,Label,Brand\nholds tea,mug,,Tall mug,E,Nor\nx,,red,No query,S,Vel\n"
    pairs = read(tmp_path, text)
    assert (pairs.titles, pairs.queries, pairs.rows_read) == (["Tall mug Nor holds tea"], ["mug"], 2)
    assert read(tmp_path, "query,title,label\nmug,Cup,S\n", pairs.reading).titles == ["Cup"]
    assert read(tmp_path, text, Reading(["title"], has_queries=True)).titles == ["Tall mug"]


def test_a_product_with_two_texts_is_refused(tmp_path):
    pairs = "query,product_id,label\nmug,007,E\n"
    assert read(tmp_path, pairs, products="product_id,title\n007,Cup\n007,Cup\n7,Pen\n").titles == ["Cup"]
    with pytest.raises(UserError, match="different rows for the product '007'"):
        read(tmp_path, pairs, products="product_id,title\n007,Cup\n007,Pen\n")


def test_an_unknown_split_is_named(tmp_path):
    with pytest.raises(UserError, match="'later'"):
        read(tmp_path, "query,title,label,split\nmug,Cup,E,Train\nmug,Pen,I,later\n")


def test_letters_and_words_are_one_label_only_in_escis_set():
    assert in_one_spelling(["Exact", "e", "S", "substitute"], []) == ["Exact", "Exact", "S", "S"]
    assert in_one_spelling(["Exact", "I", "odd"], ["E", "Irrelevant"]) == ["E", "Irrelevant", "odd"]
    assert in_one_spelling(["Exact", "E", "A"], []) == ["Exact", "E", "A"]


def test_gains():
    assert label_gains(["C", "E", "I", "S"]) == [0.01, 1, 0, 0.1]
    assert (
        label_gains(["Complement", "Exact"], ["3,2,1,0"])
        == label_gains(["C", "E"], ["exact=3", "c=1"])
        == [1, 3]
    )
    assert label_gains(["0", "2.5"]) == [0, 2.5] and label_gains(["good", "0"]) is None


@given(st.integers(0, 1000))
def test_a_query_stays_on_one_side_and_a_product_need_not(seed):
    pairs = demo_pairs(300)
    pairs.titles[:] = ["the one product"] * 300
    rows, valid, test = Inputs(pairs).split(seed)
    sides = [{pairs.queries[row] for row in rows}, set(valid.queries), set(test.queries)]
    assert sum(map(len, sides)) == len(set(pairs.queries)) and all(sides)


@given(words, words)
def test_the_product_is_cut_before_the_query_and_shared_tokens_are_marked(query, product):
    tokens = tokenize(TOKENIZER, [" ".join(product).title()], 24, [" ".join(query)])
    found, marks = TOKENIZER.convert_ids_to_tokens((tokens.ids & ID_MASK).tolist()), tokens.ids >> MARK_SHIFT
    assert len(found) == min(24, len(query) + len(product) + 3)
    kept_query, kept_product = found[1 : found.index("[SEP]")], found[found.index("[SEP]") + 1 : -1]
    assert kept_query == query or len(query) > 17
    assert kept_product == product[: len(kept_product)] != []
    assert (marks % 2).tolist() == [0] * (len(kept_query) + 2) + [1] * (len(kept_product) + 1)
    assert (marks >= 2).tolist() == [word in kept_query and word in kept_product for word in found]


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from([0, 0.1, 1]), st.integers(0, 3)), min_size=1, max_size=40
    )
)
def test_ndcg_is_scikit_learns_with_ties(rows):
    queries, gains, scores = map(np.array, zip(*rows, strict=True))
    lists = [queries == query for query in set(queries) if len(set(gains[queries == query])) > 1]
    expected = [ndcg_score([gains[own]], [scores[own]]) for own in lists]
    assert mean_ndcg(queries, gains, scores) == (
        pytest.approx(np.mean(expected)) if lists else None,
        len(lists),
    )
