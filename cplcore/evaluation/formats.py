"""A table, and its text for the terminal, Markdown, LaTeX and CSV. Names are escaped, so that none acts as markup."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_NOTE_WIDTH = 100
# tabulate escapes nothing for Markdown. For LaTeX it misses | [ * ± and †, and writes no caption.
_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, LaTeX would take these for arguments of the `\\` before.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
}


@dataclass(frozen=True)
class Number:
    value: float | None  # None if it is undefined
    digits: int = 2
    margin: float | None = None
    marks: str = ""
    p_values: Mapping[str, float] = field(default_factory=dict)  # by what it was tested against
    is_best: bool = False
    signed: bool = False
    runs: int = 0  # how many seeds it is the mean of; 0 where that does not apply
    sd: float | None = None  # over those seeds

    @property
    def text(self) -> str:
        sign = "+" if self.signed else ""
        return "n/a" if self.value is None else f"{self.value:{sign}.{self.digits}f}"

    @property
    def interval(self) -> str:
        return "" if self.margin is None else f" ±{self.margin:.{self.digits}f}"


Cell = str | Number


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""

    def numeric(self) -> list[bool]:
        """Return, for each column, whether it holds numbers."""
        return [any(isinstance(cell, Number) for cell in column) for column in zip(*self.rows, strict=True)]


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(" ", text)


def _tabulate(table: Table, escape: Callable[[str], str], style: str, header: Sequence[str] = ()) -> str:
    # Marks stand in front, so that the digits of a column line up.
    rows = [
        [escape(cell if isinstance(cell, str) else f"{cell.marks} {cell.text}{cell.interval}".strip()) for cell in row]
        for row in table.rows
    ]
    alignment = ["right" if numeric else "left" for numeric in table.numeric()]
    return tabulate(rows, header or list(map(escape, table.header)), style, disable_numparse=True, colalign=alignment)


def as_text(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        note = textwrap.wrap(printable(table.note), _NOTE_WIDTH, break_on_hyphens=False)
        header = [printable(name).replace(":", ":\n") for name in table.header]  # a user's metric has a long name
        parts.append("\n".join([table.title, _tabulate(table, printable, "simple", header), *note]))
    return "\n\n".join(parts)


def _escape_markdown(text: str) -> str:
    return html.escape(re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", printable(text)), quote=False)


def as_markdown(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        parts += [f"## {table.title}", _tabulate(table, _escape_markdown, "pipe"), _escape_markdown(table.note)]
    return "\n\n".join(filter(None, parts))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in printable(text))


def as_latex(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        tabular = _tabulate(table, _escape_latex, "latex_raw")
        caption = _escape_latex(f"{table.title}. {table.note}".strip())
        parts.append(f"\\begin{{table}}\n\\centering\n{tabular}\n\\caption{{{caption}}}\n\\end{{table}}")
    return "\n\n".join(parts)


def _escape_formula(text: str) -> str:
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    """Write the numbers unrounded, with margins and p-values in separate columns."""
    rows = []  # each maps a column's index, and a suffix for its heading, to a value
    for row in table.rows:
        values: dict[tuple[int, str], object] = {}
        for index, cell in enumerate(row):
            if isinstance(cell, str):
                values[index, ""] = _escape_formula(cell)
                continue
            values[index, ""] = cell.value
            if cell.margin is not None:
                values[index, " margin"] = cell.margin
            values |= {(index, f" p against {rival}"): p for rival, p in cell.p_values.items()}
        rows.append(values)
    columns, text = sorted({(index, "") for index in range(len(table.header))}.union(*rows)), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_escape_formula(table.header[index] + suffix) for index, suffix in columns)
    writer.writerows(map(values.get, columns) for values in rows)
    return text.getvalue().removesuffix("\n")
