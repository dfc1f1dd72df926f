"""Tables for the terminal, Markdown, LaTeX and spreadsheets. In each, a name stays text."""

import csv
import html
import io
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_NOTE_WIDTH = 100
# tabulate escapes nothing for Markdown. For LaTeX it misses | [ * ± and †, and writes no caption.
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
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


def finite(value: float) -> float | None:
    """None stands for an undefined figure."""
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Number:
    value: float | None
    digits: int = 2
    margin: float | None = None
    marks: str = ""
    p_values: Mapping[str, float] = field(default_factory=dict)  # by what it was tested against
    is_best: bool = False
    signed: bool = False
    runs: int = 0  # of which it is the mean; 0 where that does not apply
    sd: float | None = None  # over those runs

    @property
    def shown(self) -> str:
        return "n/a" if self.value is None else f"{self.value:{'+' * self.signed}.{self.digits}f}"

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
        """For each column."""
        return [any(isinstance(cell, Number) for cell in column) for column in zip(*self.rows, strict=True)]


def _plain(text: str) -> str:
    return _CONTROLS.sub(" ", text)


def _grid(table: Table, escape: Callable[[str], str], style: str) -> str:
    # Marks stand in front, so that the digits of a column line up.
    rows = [
        [escape(c if isinstance(c, str) else f"{c.marks} {c.shown}{c.interval}".strip()) for c in row]
        for row in table.rows
    ]
    sides = ["right" if numeric else "left" for numeric in table.numeric()]
    return tabulate(rows, [escape(name) for name in table.header], style, disable_numparse=True, colalign=sides)


def as_text(tables: Sequence[Table]) -> str:
    parts = (
        [t.title, _grid(t, _plain, "simple"), *textwrap.wrap(_plain(t.note), _NOTE_WIDTH, break_on_hyphens=False)]
        for t in tables
    )
    return "\n\n".join("\n".join(lines) for lines in parts)


def _markdown(text: str) -> str:
    return html.escape(re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", _plain(text)), quote=False)


def as_markdown(tables: Sequence[Table]) -> str:
    parts = (part for t in tables for part in (f"## {t.title}", _grid(t, _markdown, "pipe"), _markdown(t.note)))
    return "\n\n".join(filter(None, parts))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _plain(text))


def as_latex(tables: Sequence[Table]) -> str:
    parts = []
    for table in tables:
        grid, caption = _grid(table, _latex, "latex_raw"), _latex(f"{table.title}. {table.note}".strip())
        parts.append(f"\\begin{{table}}\n\\centering\n{grid}\n\\caption{{{caption}}}\n\\end{{table}}")
    return "\n\n".join(parts)


def _not_a_formula(text: str) -> str:
    text = _plain(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    """Unrounded, with margins and p-values in columns of their own."""
    columns: dict[tuple[int, str], dict[int, object]] = {(place, ""): {} for place in range(len(table.header))}
    for line, row in enumerate(table.rows):
        for place, cell in enumerate(row):
            if isinstance(cell, str):
                columns[place, ""][line] = _not_a_formula(cell)
                continue
            fields = {"": cell.value, " margin": cell.margin}
            for suffix, value in (fields | {f" p against {key}": p for key, p in cell.p_values.items()}).items():
                if value is not None:
                    columns.setdefault((place, suffix), {})[line] = value
    order, text = sorted(columns), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_not_a_formula(table.header[place] + suffix) for place, suffix in order)
    writer.writerows([columns[key].get(line, "") for key in order] for line in range(len(table.rows)))
    return text.getvalue().removesuffix("\n")
