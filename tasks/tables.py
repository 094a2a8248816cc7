"""A file as people save it goes in, and rows come out: JSON Lines, JSON, CSV, TSV or parquet.

The content decides the format, not the file's name. Each row keeps where it stood, for messages.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from machinery.errors import UserError, first_line

LIMIT = 2**30  # bytes of text, or of the columns that are read from a parquet file
Row = tuple[str, dict[str, Any]]  # "file, line 3", and the cells by column name
Wanted = Callable[[str], bool]


def read_rows(path: Path, wanted: Wanted) -> list[Row]:
    """`wanted` knows the column names. It finds the header, and spares reading other columns."""
    try:
        with open(path, "rb") as file:
            return rows_of(file, str(path), wanted)
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({first_line(error)}). Check the path and its permissions."
        ) from error


def rows_of(file: IO[bytes], name: str, wanted: Wanted) -> list[Row]:
    start, size = file.read(4), file.seek(0, io.SEEK_END)
    file.seek(0)
    if start == b"PAR1":
        return parquet_rows(file, name, wanted)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{name} is a spreadsheet or an archive. Save it as CSV, or unpack it.")
    refuse_if_large(name, size)
    text = re.sub(r"\r\n?", "\n", decode(file.read(), name))
    if re.match(r"\s*(?:\[\s*)?(?:\{|\]|\Z)", text) or name.lower().endswith(
        (".json", ".jsonl", ".ndjson")
    ):
        return list(json_rows(text, name))
    return list(csv_rows(text, name, wanted))


def refuse_if_large(name: str, size: int) -> None:
    if size > LIMIT:
        raise UserError(
            f"{name} holds {size / 2**30:.1f} GiB, and the limit is {LIMIT / 2**30:g}. Pass a "
            "part of it."
        )


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeError as error:
        text = data.decode("cp1252", errors="replace")
        # Some real UTF-8 means a damaged or mixed file. A run of accented letters means another
        # alphabet.
        if not data.decode(errors="ignore").isascii() or re.search(r"[\0\ufffd]|[À-ÿ]{4}", text):
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise UserError(
                f"{name}, line {line}: not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
            ) from error
        print(f"{name} is not UTF-8, so it is read as Windows-1252.")
        return text


def json_rows(text: str, name: str) -> Iterator[Row]:
    """Objects one after another, in a list or not; or one object that wraps the rows."""
    decoder, gap = json.JSONDecoder(object_pairs_hook=unique_keys), re.compile(r"[\s,\ufeff\x1a]*")
    body = text.strip()
    in_list = body.startswith("[") and body.endswith("]")
    position, end = (text.index("[") + 1, text.rindex("]")) if in_list else (0, len(text))
    line, counted, rows = 1, 0, []
    while (match := gap.match(text, position)) and (position := match.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", first_line(error))
            line = getattr(error, "lineno", line) if body.startswith("[") else line
            raise UserError(
                f"{name}, line {line}: not JSON ({cause}). Mend or remove that line."
            ) from error
        if not isinstance(value, dict):
            raise UserError(f"{name}, line {line}: not a JSON object. Write each problem as one.")
        rows.append((f"{name}, line {line}", value))
    inner = unwrap(rows[0][1]) if len(rows) == 1 and not in_list else []
    yield from [
        (f"{name}, item {number}", row) for number, row in enumerate(inner, start=1)
    ] or rows


def unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(cells := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return cells


def unwrap(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of {"data": [rows]} or {"column": [cells]}; none if the object is a row."""
    parts = [list(x.values()) if isinstance(x, dict) else x for x in document.values()]
    tables = [
        x for x in parts if isinstance(x, list) and x and all(isinstance(row, dict) for row in x)
    ]
    if len(tables) == 1 and not any(
        re.search("test|choice|option", key, re.IGNORECASE) for key in document
    ):
        return tables[0]
    if len(parts) > 1 and all(isinstance(x, list) and len(x) == len(parts[0]) for x in parts):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return []


def csv_rows(text: str, name: str, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(LIMIT)
    # The header is the early line that, under one of the delimiters, names the most columns that we
    # know.
    lines = list(islice(io.StringIO(text), 50))
    headers = [
        (next(csv.reader([line], delimiter=d)), n, d)
        for n, line in enumerate(lines)
        for d in ",;\t|"
    ]
    header, above, delimiter = max(
        headers, key=lambda h: (min(sum(map(wanted, h[0])), 2), len(h[0]) > 1, -h[1], len(h[0]))
    )
    header = [cell.strip() for cell in header]
    if repeated := [cell for cell in header if wanted(cell) and header.count(cell) > 1]:
        raise UserError(
            f"{name}, line {above + 1}: two columns are named {repeated[0]!r}. Rename one."
        )
    if any(line.strip(",;\t| \n") for line in lines[:above]):
        print(
            f"{name}: the header is on line {above + 1}, and what stands above it is taken for a "
            "title."
        )
    reader = csv.reader(
        islice(io.StringIO(text.rstrip("\x1a")), above + 1, None), delimiter=delimiter, strict=True
    )
    where = f"{name}, line {above + 2}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{where}: more cells than the header has. Quote any cell that holds "
                    f"{delimiter!r}."
                )
            row = dict(zip(header, cells + [""] * len(header), strict=False))
            for column, cell in row.items():
                if (
                    delimiter == ";"
                    and wanted(column)
                    and re.fullmatch(r"\s*-?[\d.]+,\d+\s*", cell)
                ):
                    raise UserError(
                        f"{where}: the comma in {cell!r} is ambiguous. Write 1.5, or 1200, or '1, "
                        "2'."
                    )
            # Files that were joined repeat it.
            if [cell.strip("\ufeff ") for cell in cells] != header:
                yield where, row
            where = f"{name}, line {above + 2 + reader.line_num}"
    except csv.Error as error:
        raise UserError(
            f"{where}: a quote is out of place ({error}). Double any quote inside a cell."
        ) from error


def parquet_rows(file: IO[bytes], name: str, wanted: Wanted) -> list[Row]:
    try:
        table = pyarrow.parquet.ParquetFile(file)
        names, meta = table.schema_arrow.names, table.metadata
        columns = [column for column in names if wanted(column)]
        chunks = [
            meta.row_group(i).column(j)
            for i in range(meta.num_row_groups)
            for j in range(meta.num_columns)
        ]
        refuse_if_large(
            name,
            sum(
                c.total_uncompressed_size
                for c in chunks
                if c.path_in_schema.split(".")[0] in columns
            ),
        )
        # Without two columns that we know, a stand-in row leads to the message that lists the
        # names.
        rows = table.read(columns).to_pylist() if len(columns) > 1 else [dict.fromkeys(names, "?")]
    except pyarrow.ArrowException as error:
        raise UserError(
            f"{name} is not a whole parquet file ({first_line(error)}). Fetch it again."
        ) from error
    return [
        (f"{name}, row {number}", dict.fromkeys(names) | row)
        for number, row in enumerate(rows, start=1)
    ]
