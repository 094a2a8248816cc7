"""A file as people save it goes in, and rows come out.

It may be JSON Lines, JSON, CSV or TSV, gzipped or not; parquet; an Excel workbook; or a folder from
`datasets`. The content decides, not the name. Each row keeps where it stood, for messages.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any

import chardet

from sparring.reading import binary_tables
from sparring.reading.binary_tables import Row, Wanted
from sparring.reading.layouts import nested
from sparring.system.errors import UserError, first_line

LIMIT = 2**30  # bytes of text, or of the columns that are read from a parquet file
# What editors and spreadsheets save in. Left to itself, chardet reads "ABC+BCA." as UTF-7.
ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 mac-roman koi8-r cp874 "
    "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 cp932 euc-jp gb18030 cp949 big5"
)
TITLE_LINES = 50  # the header is looked for in this many
# LaTeX that was typed into JSON with single backslashes. No valid JSON has one of these.
LONE_BACKSLASH = re.compile(r'\\\\|\\(?=[^"/bfnrtu]|u(?![0-9a-fA-F]{4}))')  # a doubled one stays


def read_rows(path: Path, wanted: Wanted, split: str = "train", whole: bool = False) -> list[Row]:
    """`wanted` knows the column names. It finds the header, and spares reading other columns.

    With `whole`, every column is read, and numbers and lists are so even in a CSV file.
    """
    try:
        if path.is_dir():
            kept = any_column if whole else wanted
            return binary_tables.saved_dataset_rows(path, kept, split, refuse_if_large)
        with open(path, "rb") as file:
            return rows_of(file, str(path), wanted, whole)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"cannot read {path} ({first_line(error)}). Check the path, and that the file is whole."
        ) from error


def any_column(name: str) -> bool:
    return bool(name.strip())


def rows_of(file: IO[bytes], name: str, wanted: Wanted, whole: bool = False) -> list[Row]:
    kept = any_column if whole else wanted
    start = file.read(4)
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if start == b"PAR1":
        return binary_tables.parquet_rows(file, name, kept, refuse_if_large)
    refuse_if_large(name, size)
    if start.startswith(b"\x1f\x8b"):
        unpacked = io.BytesIO(gzip.GzipFile(fileobj=file).read(LIMIT + 1))
        return rows_of(unpacked, name, wanted, whole)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        rows = workbook_rows(file, name, wanted, kept)
    else:
        text = decode(file.read(), name).replace("\r\n", "\n").replace("\r", "\n")
        is_named_json = re.search(r"\.(?:jsonl?|ndjson)(?:\.gz)?$", name, re.IGNORECASE)
        if is_named_json or re.match(r"\s*(?:\[\s*)?(?:\{|\]|\Z)", text):
            return list(json_rows(text, name))
        rows = list(csv_rows(text, name, wanted, kept))
    return with_types(rows) if whole else rows


def with_types(rows: list[Row]) -> list[Row]:
    """A column whose cells all spell numbers, lists or mappings gets those. A blank is None."""
    for column in rows[0][1] if rows else ():
        filled = [cells for _, cells in rows if str(cells[column]).strip()]
        values = list(takewhile(has_a_type, (nested(cells[column]) for cells in filled)))
        if len(values) < len(filled):
            values = [str(cells[column]).strip() for cells in filled]
        for _, cells in rows:
            cells[column] = None
        for cells, value in zip(filled, values, strict=True):
            cells[column] = value
    return rows


def has_a_type(value: Any) -> bool:
    return isinstance(value, int | float | list | dict)


def refuse_if_large(name: str, size: int) -> None:
    if size > LIMIT:
        sizes = f"{size / 2**30:.1f} GiB or more, and the limit is {LIMIT / 2**30:g}"
        raise UserError(f"{name} holds {sizes}. Pass a part of it.")


def decode(data: bytes, name: str) -> str:
    try:
        found = chardet.detect(data, max_bytes=LIMIT, include_encodings=ENCODINGS.split())
        return data.decode(found["encoding"] or "")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{name} is not text in any usual encoding. Save it as UTF-8.") from error


def json_rows(text: str, name: str) -> Iterator[Row]:
    """Objects one after another, in a list or not; or one object that wraps the rows."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    gap = re.compile(r"[\s,\ufeff\x1a]*")
    text = LONE_BACKSLASH.sub(r"\\\\", text)
    body = text.strip()
    in_list = body.startswith("[") and body.endswith("]")
    position, end = (text.index("[") + 1, text.rindex("]")) if in_list else (0, len(text))
    line, counted, rows = 1, 0, []
    while match := gap.match(text, position):
        position = match.end()
        if position >= end:
            break
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", first_line(error))
            if body.startswith("["):
                line = getattr(error, "lineno", line)
            raise UserError(
                f"{name}, line {line}: not JSON ({cause}). Mend or remove that line."
            ) from error
        if not isinstance(value, dict):
            raise UserError(f"{name}, line {line}: not a JSON object. Write each problem as one.")
        rows.append((f"{name}, line {line}", value))
    inner = unwrap(rows[0][1]) if len(rows) == 1 and not in_list else []
    items = [(f"{name}, item {number}", row) for number, row in enumerate(inner, start=1)]
    yield from items or rows


def unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("a key appears twice")
    return cells


def unwrap(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of {"data": [rows]} or {"column": [cells]}; none if the object is a row."""
    parts = [list(x.values()) if isinstance(x, dict) else x for x in document.values()]
    tables = [x for x in parts if isinstance(x, list) and x and all(isinstance(y, dict) for y in x)]
    if any(table[0].keys() & {"role", "from"} for table in tables):  # the messages of one chat
        return []
    has_own_lists = any(re.search("test|choice|option", key, re.IGNORECASE) for key in document)
    if len(tables) == 1 and not has_own_lists:
        return tables[0]
    if len(parts) > 1 and all(isinstance(x, list) and len(x) == len(parts[0]) for x in parts):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return []


def how_like_a_header(cells: Sequence[str], line: int, wanted: Wanted) -> tuple[int, ...]:
    """The header is the first line that names two columns that we know."""
    return min(sum(map(wanted, cells)), 2), len(cells) > 1, -line, len(cells)


def under_header(
    header: Sequence[str], body: Iterable[tuple[str, Sequence[Any]]], where: str, wanted: Wanted
) -> Iterator[Row]:
    """`body` has each later line's place and cells, and `where` is the header's place."""
    header = [cell.strip() for cell in header]
    if repeated := [cell for cell in header if wanted(cell) and header.count(cell) > 1]:
        raise UserError(f"{where}: two columns are named {repeated[0]!r}. Rename one.")
    for where, cells in body:
        if any(str(cell).strip() for cell in cells[len(header) :]):
            fix = "Quote any cell that holds the separator"
            raise UserError(f"{where}: more cells than the header has. {fix}.")
        if [str(cell).strip("\ufeff ") for cell in cells] != header:  # joined files repeat it
            yield where, dict(zip(header, [*cells, *[""] * len(header)], strict=False))


def csv_rows(text: str, name: str, wanted: Wanted, kept: Wanted) -> Iterator[Row]:
    csv.field_size_limit(LIMIT)
    lines = list(islice(io.StringIO(text), TITLE_LINES))
    candidates = [
        (next(csv.reader([line], delimiter=delimiter)), number, delimiter)
        for number, line in enumerate(lines)
        for delimiter in ",;\t|"
    ]
    header, above, delimiter = max(candidates, key=lambda c: how_like_a_header(c[0], c[1], wanted))

    def body() -> Iterator[tuple[str, list[str]]]:
        rest = islice(io.StringIO(text.rstrip("\x1a")), above + 1, None)
        reader = csv.reader(rest, delimiter=delimiter, strict=True)
        line = above + 2
        try:
            for cells in reader:
                yield f"{name}, line {line}", cells
                line = above + 2 + reader.line_num
        except csv.Error as error:
            cause = f"a quote is out of place ({error}). Double any quote inside a cell"
            raise UserError(f"{name}, line {line}: {cause}.") from error

    for where, row in under_header(header, body(), f"{name}, line {above + 1}", kept):
        # Semicolons are what a spreadsheet saves where the comma is the decimal point.
        for column, cell in row.items():
            if delimiter == ";" and kept(column) and re.fullmatch(r"\s*-?[\d.]+,\d+\s*", cell):
                fix = "Write 1.5, or 1200, or '1, 2'"
                raise UserError(f"{where}: the comma in {cell!r} is ambiguous. {fix}.")
        yield where, row


def workbook_rows(file: IO[bytes], name: str, wanted: Wanted, kept: Wanted) -> list[Row]:
    """From the one sheet that has a header with two columns that we know."""
    found = []
    with binary_tables.workbook(file, name, refuse_if_large) as sheets:
        for sheet in sheets:
            top = binary_tables.lines_of(sheet, last=TITLE_LINES) or {1: []}
            texts = {number: list(map(str, cells)) for number, cells in top.items()}
            likeness = {n: how_like_a_header(cells, n, wanted) for n, cells in texts.items()}
            above = max(likeness, key=lambda number: likeness[number])
            found.append((likeness[above][0], sheet, above, texts[above]))
        best = [each for each in found if each[0] == 2] or found[:1]
        if len(best) > 1:
            titles = " and ".join(sheet.title for _, sheet, _, _ in best)
            raise UserError(f"{name}: the sheets {titles} all hold problems. Keep one.")
        [(_, sheet, above, header)] = best
        # A stray cell can make a sheet 16,384 columns wide.
        width = max((n for n, cell in enumerate(header, start=1) if kept(cell)), default=1)
        lines = binary_tables.lines_of(sheet, first=above + 1, width=width)
    place = f"{name}, sheet {sheet.title}, row "
    body = [(f"{place}{number}", cells) for number, cells in lines.items()]
    return list(under_header(header[: max(width, 50)], body, f"{place}{above}", kept))
