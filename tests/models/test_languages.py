import csv
import gzip
import logging
from pathlib import Path

import pytest

from pgmwn_fast.data.demo import demo_catalogue
from pgmwn_fast.errors import UserError
from pgmwn_fast.models import loading
from pgmwn_fast.models.languages import (
    DEFAULT_ENCODER,
    MULTILINGUAL_ENCODER,
    choose_encoder,
    warn_if_unreadable,
)
from tests.tiny import TOKENIZER

SHARED = Path(__file__).parents[3] / "shared" / "data"
ENGLISH = demo_catalogue(200).titles
RUSSIAN = ["Чайник электрический Bosch TWK 3A011", "Лампа светодиодная 7 Вт E27", "Утюг паровой Philips"]
FOREIGN = {
    "ru": RUSSIAN,
    "ja": ["電気ケトル 1.2L ホワイト", "ステンレス水筒 500ml", "ワイヤレスイヤホン 黒"],
    "de": ["Bosch Akkuschrauber GSR 12V mit Koffer", "WMF Bratpfanne 28 cm Edelstahl", "Kaffeetasse weiß"],
    "pt": ["Frigideira antiaderente Tramontina 24 cm", "Tênis de corrida masculino", "Caneca de porcelana"],
}


@pytest.mark.parametrize("language", FOREIGN)
def test_other_languages_get_the_multilingual_encoder(language, caplog):
    with caplog.at_level(logging.INFO, "pgmwn_fast"):
        assert choose_encoder(FOREIGN[language]) == MULTILINGUAL_ENCODER
    assert repr(language) in caplog.text and MULTILINGUAL_ENCODER in caplog.text


def test_a_minority_in_another_script_is_enough():
    assert choose_encoder(ENGLISH + RUSSIAN * 12) == MULTILINGUAL_ENCODER


@pytest.mark.parametrize("titles", [ENGLISH, ENGLISH + RUSSIAN, ["mug", "tee"], ["AB12-x7", "4006381333931"]])
def test_english_and_text_with_no_language_keep_the_default(titles):
    assert choose_encoder(titles) == DEFAULT_ENCODER


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("amazon_beauty/train.csv", DEFAULT_ENCODER),
        ("amazon_electronics/train.csv", DEFAULT_ENCODER),
        ("uhtt_appliances/all.csv.gz", MULTILINGUAL_ENCODER),
    ],
)
def test_real_catalogues(name, expected):
    if not (SHARED / name).exists():
        pytest.skip(f"the real catalogue {name} is not beside the project")
    with (gzip.open if name.endswith(".gz") else open)(SHARED / name, "rt", encoding="utf-8") as file:
        assert choose_encoder([row["title"] for row in csv.DictReader(file)]) == expected


def test_a_named_encoder_that_cannot_read_the_titles_gets_a_warning(caplog):
    warn_if_unreadable("tiny", TOKENIZER, ENGLISH)
    assert not caplog.text
    warn_if_unreadable("tiny", TOKENIZER, RUSSIAN)
    assert "tiny cannot read" in caplog.text and MULTILINGUAL_ENCODER in caplog.text


def test_with_no_network_one_request_is_made_and_none_for_a_folder(encoder, monkeypatch):
    requests = []

    def unreachable(url, timeout):
        requests.append(url)
        raise ConnectionError("no route")

    monkeypatch.setattr(loading.huggingface_hub, "get_hf_file_metadata", unreachable)
    loading.load_encoder(str(encoder), "mean")
    with pytest.raises(UserError, match="no route"):
        loading.load_encoder("absent/encoder", "mean")
    assert len(requests) == 1
