"""Lists the usual names of a catalogue's columns, and matches a name against them."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

Wanted = Sequence[Sequence[str]]
"""The columns that a reader looks for, each as its possible names. They tell the header from what surrounds it."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


# Best first. `type` and `description` are absent on purpose: they are as often something else.
TEXT_NAMES = _names(
    """title, product title, product name, item title, item name, post title, listing title, name,
    titel, produktname, artikelname, artikelbezeichnung, bezeichnung, titre, nom du produit, nom, titulo,
    nombre del producto, nombre, nome do produto, nome, titolo, naam, namn, navn, nazwa, nazev,
    наименование, название, 商品名, 商品名称, 상품명, text, product, produkt, produit, producto, produto, item"""
)
LABEL_NAMES = _names(
    """category, product category, categories, product categories, category path, category name, item category,
    category tree, product category tree, kategorie, kategorien, warengruppe, categorie, categoria, categorias,
    categorieen, kategori, kategorier, kategoria, категория, категории, カテゴリ, カテゴリー, 分类, 类目, 카테고리,
    label, labels, google product category, main category, product type, category id, category code, class"""
)
ID_NAMES = _names(
    """id, example id, product id, item id, sku, asin, parent asin, handle, uniq id, artikelnummer, артикул, gtin, ean,
    upc, barcode"""
)
REVIEWED_NAMES = _names(
    "reviewed_category, reviewed label, corrected category, correct category, corrected label, correction, new category"
)
CATALOGUE_COLUMNS: Wanted = (TEXT_NAMES, LABEL_NAMES, ID_NAMES)

QUERY_NAMES = _names("query, search query, search term, query text, keyword, keywords")
RELEVANCE_NAMES = _names("esci label, esci, relevance, relevance label, label, judgement, judgment, grade")
LOCALE_NAMES = _names("product locale, query locale, locale")
SPLIT_NAMES = _names("split")
PRODUCT_ID_NAMES = _names("product id, item id, asin, sku, product uid")
PRODUCT_DETAILS: Wanted = (
    _names("product brand, brand"),
    _names("product color, product color name, product colour, color, colour"),
    _names("product bullet point, product bullet points, bullet point, bullet points, bullets"),
    _names("product description, description"),
)
"""What follows a pair's product title, where the file has it."""


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Drops case, accents, spaces and punctuation, so that `Product_Title` and `productTitle` are one name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name[:200]).casefold())) or name[:200]


def count_wanted(names: Iterable[str], wanted: Wanted) -> int:
    present = set(map(plain_name, names))
    return sum(not present.isdisjoint(map(plain_name, choices)) for choices in wanted)
