"""Lists the usual names of a catalogue's columns, and matches a name against them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

Wanted = Sequence[Sequence[str]]
"""The columns that a reader looks for, each as its possible names. They tell the header from what surrounds it."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


# Best first. `type` and `description` are absent on purpose: their values must tell what they are.
TEXT_NAMES = _names(
    """title, product title, product name, item title, item name, post title, listing title, name,
    titel, produktname, artikelname, artikelbezeichnung, bezeichnung, titre, nom du produit, nom, titulo,
    nombre del producto, nombre, nome do produto, nome, titolo, naam, namn, navn, nazwa, nazev,
    наименование, название, 商品名, 商品名称, 상품명, text, product, produkt, produit, producto, produto, item,
    имя, назва, ім'я, ürün adı, isim, név, nume, nimi, naziv, όνομα, nama, nama produk, tên, tên sản phẩm,
    名称, 名稱, 商品名稱, 名前, 이름, ชื่อ, ชื่อสินค้า, الاسم, اسم المنتج, نام, שם"""
)
LABEL_NAMES = _names(
    """category, product category, categories, product categories, category path, category name, item category,
    category tree, product category tree, kategorie, kategorien, warengruppe, categorie, categoria, categorias,
    categorieen, kategori, kategorier, kategoria, категория, категории, カテゴリ, カテゴリー, 分类, 类目, 카테고리,
    label, labels, google product category, main category, product type, category id, category code, class,
    product cat, категорія, категорії, kategoriler, kategóriák, categorii, kategorije, osastot, κατηγορία, κατηγορίες,
    danh mục, 分類, หมวดหมู่, التصنيفات, التصنيف, دسته‌ها, קטגוריות, קטגוריה"""
)
ID_NAMES = _names(
    """id, example id, product id, item id, sku, asin, parent asin, handle, uniq id, artikelnummer, артикул, gtin, ean,
    upc, barcode, url handle, handle id"""
)
_ALSO_VALUES = frozenset(
    _names("product, produkt, produit, producto, produto, item, text, label, labels, class")
)
"""Names that are as often a cell of an ordinary row."""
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


@lru_cache(maxsize=4096)
def base_name(name: str) -> str:
    """Returns the `plain_name` without what exports add to it, as in `g:title`, `Name (en)` and `name-de_DE-print`."""
    additions = r"^(?:g|tax):|\s*[(\[].*|-[a-z]{2}_[A-Z]{2}(?:-\w+)?$"
    return plain_name(re.sub(additions, "", name[:200].strip()))


def numbered_names(count: int) -> list[str]:
    """Names the columns of a file that has no header."""
    return [f"column{number}" for number in range(1, count + 1)]


def asks_by_number(wanted: Wanted) -> bool:
    return any(re.fullmatch(r"column\d+", plain_name(names[0])) for names in wanted)


def _found(names: Iterable[str], wanted: Wanted) -> list[set[str]]:
    present = {spelling(name) for name in names for spelling in (plain_name, base_name)}
    return [present.intersection(map(plain_name, choices)) for choices in wanted]


def count_wanted(names: Iterable[str], wanted: Wanted) -> int:
    return sum(map(bool, _found(names, wanted)))


def header_score(names: Iterable[str], wanted: Wanted) -> int:
    """Scores a row as the header. A name that is often a cell counts less, and nothing if it is the only one."""
    found = list(filter(None, _found(names, wanted)))
    score = sum(1 if names <= _ALSO_VALUES else 3 for names in found)
    return score if score > 1 else 0
