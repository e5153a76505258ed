import pytest

from pgmwn_fast.data.descriptions import check_descriptions, read_descriptions

PATH = "Home, Garden > Cups - Mugs"
GID = "gid://shopify/TaxonomyCategory"


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (f"# Version: 2021\r\n1 - Home, Garden\r\n37 - {PATH}\r\n\r\n", ["37", PATH]),
        (
            f"# Format: a : b\n\n{GID}/hg    : Home, Garden\n{GID}/hg-1  : {PATH}\n",
            ["hg-1", f"{GID}/hg-1", PATH],
        ),
        (f"\ufeffHome, Garden\n{PATH}", [PATH]),
        (f"37\u00a0\u2013 {PATH}\n", ["37"]),
        (f"code\tpath\n1\tHome, Garden\n37\t{PATH}\n", ["37"]),
    ],
    ids=["Google", "Shopify", "paths alone", "retyped in part", "a table"],
)
def test_a_taxonomy_gives_the_paths_and_names_the_labels_that_it_lacks(text, labels, tmp_path, caplog):
    (tmp_path / "taxonomy.txt").write_bytes(text.encode())
    descriptions = read_descriptions(tmp_path / "taxonomy.txt")
    assert [descriptions[label.casefold()] for label in labels] == [PATH] * len(labels)
    check_descriptions(descriptions, [*labels, "Toys"])
    assert "does not describe 1 categories, such as 'Toys'" in caplog.text
