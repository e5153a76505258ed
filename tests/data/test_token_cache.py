import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmwn_fast.data import token_cache
from pgmwn_fast.data.demo import demo_pairs
from pgmwn_fast.data.token_cache import cached_tokens
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.pipeline.digests import _repr_in_pieces
from tests.tiny import TOKENIZER

WORDS = st.lists(st.sampled_from(["mug", "tee", " ", "red", "é", "<b>"]), max_size=12).map("".join)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr(token_cache, "_FEWEST_ROWS", 1)
    return tmp_path


def is_right(texts, max_tokens=16, queries=None):
    found, expected = (read(TOKENIZER, texts, max_tokens, queries) for read in (cached_tokens, tokenize))
    return [part.tolist() for part in found.flatten()] == [part.tolist() for part in expected.flatten()]


@given(st.lists(WORDS, min_size=1, max_size=3), st.sampled_from([8, 16]), st.booleans())
def test_no_other_texts_or_options_get_these_tokens(texts, max_tokens, has_queries):
    assert is_right(texts, max_tokens, texts[::-1] if has_queries else None)
    assert is_right(["".join(texts), *[""] * (len(texts) - 1)], max_tokens)


def test_a_second_run_maps_the_private_file(cache, monkeypatch):
    assert is_right(["red mug"])
    monkeypatch.setattr(token_cache, "token_chunks", None)
    assert is_right(["red mug"]) and not cached_tokens(TOKENIZER, ["red mug"], 16, None).ids.flags.writeable
    assert [path.stat().st_mode & 0o077 for path in cache.glob("*.tokens")] == [0]


@pytest.mark.parametrize("size", [0, 3, 8])
def test_a_file_cut_short_is_made_again(cache, size):
    assert is_right(["red mug", "tee"])
    (path,) = cache.glob("*.tokens")
    path.write_bytes(path.read_bytes()[:size])
    assert is_right(["red mug", "tee"])


def test_old_files_make_room_and_a_cache_is_not_needed(cache, monkeypatch):
    monkeypatch.setattr(token_cache, "_KEPT_BYTES", 1)
    assert is_right(["mug"]) and is_right(["tee"]) and len(list(cache.glob("*.tokens"))) == 1
    (cache / "file").touch()
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: cache / "file/tokens")
    assert is_right(["red"])


def test_a_digest_reads_the_repr_in_pieces(monkeypatch):
    monkeypatch.setattr("pgmwn_fast.pipeline.digests._ITEMS_AT_ONCE", 3)
    assert "".join(_repr_in_pieces(demo_pairs(10))) == repr(demo_pairs(10))
