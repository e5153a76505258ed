"""Describes the product exports of shop platforms, as far as the usual column names do not."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pgmwn_fast.data.columns import plain_name


class Platform(NamedTuple):
    name: str
    signs: tuple[str, ...]
    """Patterns that each match the `plain_name` of some column."""
    labels: tuple[str, ...] = ()
    """Further category columns, which come after the usual ones."""
    between_paths: str = ""
    """What always separates a product's categories. The export escapes it within a name, or allows it in none."""
    between_levels: str = ""
    kinds: tuple[str, ...] = ()
    """Values of the second column that mark the export too, whatever the language of its header."""


PLATFORMS = (
    Platform(
        "Shopify",
        ("(url)?handle", "vendor|bodyhtml|option1(name|value)|variant(sku|price)"),
        (
            "standardized product type",
            "type",
            "custom product type",
            "google shopping google product category",
        ),
    ),
    Platform(
        "Magento",
        ("sku", "attributeset(code)?|storeviewcode|productwebsites"),
        ("category ids",),
        between_levels="/",
    ),
    Platform(
        "WooCommerce",
        ("visibilityincatalog|isfeatured|soldindividually|sichtbarkeitimkatalog|видимостьвкаталоге",),
        between_paths=",",
        kinds=("simple", "variable", "variation", "grouped", "external"),
    ),
    Platform("PrestaShop", (".+xyz",), between_paths=","),
    Platform(
        "BigCommerce",
        ("item(type)?|categorydetails", "productcodesku|inventorytracking|trackinventory|calculatedprice"),
        ("category details", "category string"),
        between_paths=";",
        between_levels="/",
    ),
    Platform(
        "Squarespace", ("product(id|type)noneditable|hostedimageurls",), between_paths=",", between_levels="/"
    ),
    Platform(
        "Akeneo",
        ("sku|uuid|code", "family(variant)?", "groups|enabled|parent"),
        ("family",),
        between_paths=",",
    ),
    Platform(
        "Wix",
        ("handle(id)?", "fieldtype"),
        ("collection", "primary category slug", "category slugs"),
        between_paths=";",
    ),
    Platform("Google Merchant", ("g?id", "g?imagelink"), ("product types", "fb product category")),
)


def platform_of(header: Sequence[str], first_record: Sequence[str]) -> Platform | None:
    names = list(map(plain_name, header))
    kind = first_record[1].partition(",")[0] if len(first_record) > 1 else ""  # as in "simple, virtual"
    for platform in PLATFORMS:
        if kind in platform.kinds or all(
            any(re.fullmatch(sign, name) for name in names) for sign in platform.signs
        ):
            return platform
    return None
