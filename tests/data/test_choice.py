"""Finding the columns of the title and the category."""

import pytest

from pgmwn_fast.errors import AmbiguityError, UserError
from tests.data.files import LABELS, PRODUCTS, TITLES, read_rows


def table(header, cells):
    """Makes the rows of `PRODUCTS` from `cells`, in which T is the title, L the label and N a number."""
    rows = [
        [cell.format(T=title, L=label, N=1000 + number) for cell in cells]
        for number, (title, label) in enumerate(PRODUCTS)
    ]
    return [header.split("|"), *rows]


EXPORTS = {
    "Shopify": ("Handle|Title|Vendor|Product Category|Type", ["h-{N}", "{T}", "Acme", "", "{L}"]),
    "WooCommerce": ("ID|Тип|Имя|Категории", ["{N}", "simple", "{T}", "{L},Sale {N}"]),
    "Magento": (
        "sku|attribute_set_code|product_type|name|categories",
        ["{N}", "Default", "simple", "{T}", "{L}"],
    ),
    "PrestaShop": ("Product ID|Name *|Categories (x,y,z...)", ["{N}", "{T}", "{L},Sale {N}"]),
    "BigCommerce": (
        "Item Type|Product Name|Product Type|Track Inventory|Category",
        ["Product", "{T}", "P", "none", "{L};Sale {N}"],
    ),
    "Squarespace": (
        "Product ID [Non Editable]|Product Type [Non Editable]|Title|Categories",
        ["{N}", "PHYSICAL", "{T}", "{L}, Sale {N}"],
    ),
    "Akeneo": ("sku|enabled|family|name-de_DE|name-en_US", ["{N}", "1", "{L}", "Ding {N}", "{T}"]),
    "Wix": ("handleId|fieldType|name|collection", ["{N}", "Product", "{T}", "{L};Sale {N}"]),
    "Google Merchant": (
        "id|title|image_link|google_product_category|product_type",
        ["{N}", "{T}", "", "", "{L}"],
    ),
    "an empty title": ("Title|Product Name|Category", ["", "{T}", "{L}"]),
    "Turkish": ("Stok Kodu|Ürün Adı|Fiyat|Kategori", ["K{N}", "{T}", "{N},90", "{L}"]),
    "words in the names": ("prodCode|displayName|brand|masterCat", ["A{N}", "{T}", "Acme", "{L}"]),
    "no known word": ("zz|qq|ww", ["{N}", "{L}", "{T}"]),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_needs_no_option(tmp_path, export):
    catalogue = read_rows(tmp_path, table(*EXPORTS[export]))
    assert (catalogue.titles, catalogue.labels) == (TITLES, LABELS)


def test_two_plausible_columns_stop_with_both_choices(tmp_path):
    with pytest.raises(AmbiguityError) as stop:
        read_rows(tmp_path, table("title|Shop category|Feed category", ["{T}", "{L}", "Home {L}"]))
    assert stop.value.choices[:2] == [
        ["--label-column", "Shop category"],
        ["--label-column", "Feed category"],
    ]


def test_a_file_with_no_header_says_how_to_read_all_its_rows(tmp_path):
    rows = table("", ["{N}", "{T}", "{L}"])[1:]
    with pytest.raises(UserError, match=r"no header.*--text-column column2 --label-column column3"):
        read_rows(tmp_path, rows)
    assert read_rows(tmp_path, rows, text_columns=["column2"], label_column="column3").titles == TITLES


def test_numbered_columns_are_the_levels_of_a_path(tmp_path):
    catalogue = read_rows(tmp_path, table("title|Category 2|Category 1", ["{T}", "Fine {L}", "{L}"]))
    assert catalogue.labels == [f"{label} > Fine {label}" for label in LABELS]
