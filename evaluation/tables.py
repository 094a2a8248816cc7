"""A table as text, Markdown, CSV or LaTeX. Its first row is the header, and its cells stay text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from textwrap import fill, wrap

from sparring.system.errors import printable

Rows = Sequence[Sequence[str]]
NOTE = "note"
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
    "--": "-{}-",  # or it would be one long dash
}
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
GREEK += " upsilon phi chi psi omega"  # settings are often named after a weight, as in β=0.1
for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True):
    LATEX[letter] = f"$\\{name}$"


def on_one_line(rows: Rows) -> list[list[str]]:
    return [["".join(x if x.isprintable() else " " for x in cell) for cell in row] for row in rows]


def with_notes(rows: Rows, notes: Sequence[Sequence[str]]) -> Rows:
    """With a last column for the notes on each row below the header, if there are any."""
    if not any(notes):
        return rows
    cells = [NOTE, *map("; ".join, notes)]
    return [[*row, cell] for row, cell in zip(rows, cells, strict=True)]


def no_formula(cell: str) -> str:
    """A spreadsheet runs a cell that starts with one of these signs, unless it is a number."""
    cell = cell.removeprefix("--")
    is_formula = re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-]?[\d.]*", cell)
    return f"'{cell}" if is_formula else cell


def as_text(rows: Rows) -> str:
    """A note would make its row too wide for a terminal, so it stands below it."""
    rows, notes = on_one_line(rows), [""] * len(rows)
    if rows[0][-1] == NOTE:
        notes = ["", *(row[-1] for row in rows[1:])]
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for (name, *cells), note in zip(rows, notes, strict=True):
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *padded]).rstrip())
        lines += wrap(note, 100, initial_indent="  ^ ", subsequent_indent="    ")
    return "\n".join(lines)


def in_markdown(text: str) -> str:
    return re.sub(r"[\\|*<`\[&~$]|\b_|_\b", r"\\\g<0>", text)


def as_markdown(rows: Rows) -> str:
    escaped = [map(in_markdown, row) for row in on_one_line(rows)]
    header, *body = (f"| {' | '.join(row)} |" for row in escaped)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def as_csv(rows: Rows) -> str:
    """Each column of estimates becomes two columns of numbers: the mean, and the margin."""
    header, *body = rows
    has_margin = [any("±" in row[index] for row in body) for index in range(len(header))]
    has_margin[0] = False
    if header[-1] == NOTE:
        has_margin[-1] = False
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        cells = []
        for cell, is_estimate in zip(row, has_margin, strict=True):
            if not is_estimate:
                cells.append(cell)
            elif row is header:
                cells += [cell, f"{cell} ±"]
            else:
                mean, _, margin = cell.partition(" ± ")
                cells += ["" if mean in ("-", "baseline") else mean, margin]
        writer.writerow(map(no_formula, cells))
    return text.getvalue().rstrip()


def in_latex(text: str) -> str:
    return re.sub(r"--|[\\~^±&%$#_{}<>|\[*α-νξπρσ-ω]", lambda m: LATEX.get(m[0], "\\" + m[0]), text)


def stacked(heading: str) -> str:
    """On several lines if it is long, so that the table fits a page."""
    parts = [in_latex(part) for part in wrap(heading, 12, break_long_words=False)]
    return r"\shortstack[r]{" + r"\\".join(parts) + "}" if len(parts) > 1 else "".join(parts)


def as_latex(rows: Rows, words: Sequence[str] = ()) -> str:
    """A whole float, which needs no package. The words and the rows' notes are its caption."""
    rows, sentences = on_one_line(rows), on_one_line([words])[0]
    if rows[0][-1] == NOTE:
        sentences += [f"{name}: {note}." for name, *_, note in rows[1:] if note]
        rows = [row[:-1] for row in rows]
    header = " & ".join(map(stacked, rows[0])) + r" \\"
    body = [" & ".join(map(in_latex, row)) + r" \\" for row in rows[1:]]
    lines = [r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"]
    if sentences:
        lines.append(rf"\caption{{{in_latex(' '.join(sentences))}}}\smallskip")
    lines.append(r"\begin{tabular}{l" + "r" * (len(rows[0]) - 1) + "}")
    lines += [r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines)


FORMATS: dict[str, Callable[[Rows], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
}
WITH_WORDS = ("text", "markdown", "latex")  # a CSV file has no place for any


def with_words(rows: Rows, words: Sequence[str], table_format: str) -> str:
    """A table, and paragraphs that go wherever it does."""
    if table_format == "latex":
        return as_latex(rows, words)
    paragraphs = [FORMATS[table_format](rows)]
    for text in map(printable, words):
        escaped = in_markdown(text) if table_format == "markdown" else text
        paragraphs.append(fill(escaped, 100, break_on_hyphens=False, break_long_words=False))
    return "\n\n".join(paragraphs)
