"""Writes one table in every format that the product reads."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import openpyxl
import pyarrow
import pyarrow.parquet
import xlwt

from pgmwn_fast.data.catalogue import read_catalogue
from pgmwn_fast.data.reading import Reading

KINDS = {
    "Mugs": ["stoneware mug", "enamel camping mug", "espresso mug"],
    "Pans": ["cast iron pan", "copper sauce pan", "steel crepe pan"],
    "Lamps": ["brass desk lamp", "paper floor lamp", "reading lamp"],
}
PRODUCTS = [
    (f"{look} {name}", kind)
    for look in ("Large", "Rustic", "Plain", "Vintage")
    for kind, names in KINDS.items()
    for name in names
]
TITLES, LABELS = map(list, zip(*PRODUCTS, strict=True))


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def read_rows(folder, rows, **reading):
    (folder / "items.csv").write_bytes(as_csv(rows).encode())
    return read_catalogue(folder / "items.csv", Reading(**reading))


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def write_xlsx(path, rows, merges=()):
    """`merges` are (column, first row, last row), counted from 0."""
    book = openpyxl.Workbook()
    for number, row in enumerate(rows, start=1):
        for column, value in enumerate(row, start=1):
            book.active.cell(number, column, value).data_type = "s"
    for column, first, last in merges:
        book.active.merge_cells(None, first + 1, column + 1, last + 1, column + 1)
    book.save(path)


def write_xls(path, rows, merges=()):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Items", cell_overwrite_ok=True)
    for number, row in enumerate(rows):
        for column, value in enumerate(row):
            sheet.write(number, column, value)
    for column, first, last in merges:
        sheet.merge(first, last, column, column)
    book.save(path)


def write_ods(path, rows, merges=()):
    spans = {(first, column): last - first + 1 for column, first, last in merges}

    def cell(value, place):
        span = spans.get(place, 1)
        return f'<t:table-cell t:number-rows-spanned="{span}"><x:p>{escape(value)}</x:p></t:table-cell>'

    body = "".join(
        f"<t:table-row>{''.join(cell(value, (number, column)) for column, value in enumerate(row))}</t:table-row>"
        for number, row in enumerate(rows)
    )
    space = "urn:oasis:names:tc:opendocument:xmlns"
    content = (
        f'<o:document-content xmlns:o="{space}:office:1.0" xmlns:t="{space}:table:1.0" xmlns:x="{space}:text:1.0">'
        f'<t:table t:name="Items">{body}<t:table-row t:number-rows-repeated="1000"/></t:table></o:document-content>'
    )
    path.write_bytes(
        zipped({"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "content.xml": content})
    )


def write_feed(path, rows):
    items = "".join(
        f"<item>{''.join(f'<g:{name}>{escape(value)}</g:{name}>' for name, value in record.items())}</item>"
        for record in records(rows)
    )
    feed = f'<rss xmlns:g="http://base.google.com/ns/1.0"><channel><title>Shop</title>{items}</channel></rss>'
    path.write_bytes(f'<?xml version="1.0" encoding="UTF-8"?>{feed}'.encode())


def write_shards(path, rows):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number, record in enumerate(records(rows)):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path / f"part-{number:03}.parquet")


def _text_writer(render):
    return lambda path, rows: path.write_bytes(render(rows).encode("utf-8-sig"))


WORKBOOKS = {"xlsx": write_xlsx, "xls": write_xls, "ods": write_ods}
WRITERS = WORKBOOKS | {
    "xml": write_feed,
    "shards": write_shards,
    "zip": lambda path, rows: path.write_bytes(
        zipped({"README.txt": "a,b", "mug.jpg": "", "export/items.csv": as_csv(rows).encode("utf-8-sig")})
    ),
    "csv": _text_writer(as_csv),
    "tsv": _text_writer(lambda rows: as_csv(rows, delimiter="\t")),
    "json": _text_writer(lambda rows: json.dumps({"products": records(rows)}, ensure_ascii=False)),
    "jsonl": _text_writer(
        lambda rows: "\n".join(json.dumps(record, ensure_ascii=False) for record in records(rows))
    ),
}
