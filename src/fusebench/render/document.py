"""What a report says, apart from how it is drawn. The terminal, HTML, xlsx and Markdown views draw it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal
from urllib.parse import quote

MISSING = "n/a"
Cell = str | int | float | None
Tone = Literal["plain", "good", "bad", "warn"]

VERDICT_TONES: dict[str, Tone] = {
    "faster": "good",
    "better": "good",
    "passed": "good",
    "PASS": "good",
    "slower": "bad",
    "worse": "bad",
    "wrong": "bad",
    "failed": "bad",
    "crashed": "bad",
    "FAIL": "bad",
    "not_applied": "warn",
    "inconclusive": "warn",
    "not confirmed": "warn",
    "nothing won": "warn",
    "WARNING": "warn",
}
BASELINE_COLOUR = "#6b7a90"
# Grey dots cannot be told from blue ones.
BASELINE_DOTS = "#e8890c"
VARIANT_COLOUR = "#2563eb"
GAIN_COLOUR = "#15803d"
LOSS_COLOUR = "#c62828"
SERIES_COLOURS = (VARIANT_COLOUR, BASELINE_DOTS, "#9333ea", "#0e9aa7", "#b59f00", "#db2777")

# Messages put a command or a key between backticks. None of these characters can end a Markdown span.
CODE = re.compile(r"`([^`<>&@|\n]+)`")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Column:
    title: str
    format: str = ""
    """A format spec such as `,.1f`, `+.2f`, `,d`, `.1%` or `.2e`; empty for text."""
    bar: bool = False
    """Draw each value's size as a bar. With a signed format a positive value must be better: it is green."""
    toned: bool = False
    """Colour the cells that are verdicts."""
    operator: bool = False
    """Its cells name operators. In a page each leads to all else that is known of that operator."""


class Linked(str):
    """A cell that a page shows as a link."""

    address: str

    def __new__(cls, text: str, address: str = "") -> "Linked":
        made = super().__new__(cls, text)
        made.address = address
        return made


class Marked(str):
    """A cell whose end a page highlights."""

    tail: str

    def __new__(cls, text: str, tail: str = "") -> "Marked":
        made = super().__new__(cls, text)
        made.tail = tail
        return made


def href(path: str) -> str:
    """Return the address of a file, from its path relative to the report."""
    return "./" + quote(path, errors="surrogateescape")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def without(self, column: str) -> "Table":
        at = [known.title for known in self.columns].index(column)
        rows = [[*row[:at], *row[at + 1 :]] for row in self.rows]
        return replace(self, columns=[*self.columns[:at], *self.columns[at + 1 :]], rows=rows)


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"
    heading: str = ""
    preformatted: bool = False
    is_advice: bool = False
    anchor: str = ""
    """A page's other parts can link to it, as `#anchor`."""
    links: Sequence[Linked] = ()
    """A page shows those that have an address, below the text."""


@dataclass(frozen=True)
class Link:
    text: str
    path: str
    """Relative to the report."""
    has_operators: bool = False
    """The page that it leads to knows more of this page's operators."""


@dataclass(frozen=True)
class Chart:
    """A Plotly figure as plain data. Only the HTML view draws it.

    A trace's `meta` may hold `links`, an address for each point, and `calls`, if its points are operators'.
    """

    title: str
    traces: Sequence[dict[str, Any]]
    layout: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    least_width_px: int = 0
    """In a narrower page it scrolls."""


@dataclass(frozen=True)
class Pictures:
    """PNG files with their captions, two to a row. Only the HTML view draws them."""

    title: str
    pictures: Sequence[tuple[str, bytes]]


Block = Table | Text | Link | Chart | Pictures


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    group: str = ""
    """The sections of a group, such as one rank's, share one menu in a page's list of sections."""


@dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]
    subtitle: str = ""

    @property
    def tables(self) -> list[Table]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Table)]


def next_step(text: str, *links: Linked) -> Text:
    """Make the box that follows a report's answer."""
    return Text(text, heading="Next", links=links)


def table_of(title: str, rows: Iterable[Any], columns: Mapping[str, Column], note: str = "") -> Table:
    """Make a table of these attributes of each row."""
    cells = [[attrgetter(key)(row) for key in columns] for row in rows]
    return Table(title, list(columns.values()), cells, note)


def filled(tables: Iterable[Table]) -> list[Table]:
    """Return the tables that have rows."""
    return [table for table in tables if table.rows]


def gain_columns(spec: str = "+.1f") -> list[Column]:
    """Return the columns of a gain and of the two ends of its interval."""
    return [Column(title, spec) for title in ("Gain %", "95% low", "95% high")]


def cut_note(rows: Sized, shown: int | None) -> str:
    return f"The first {shown:,} of {len(rows):,}." if shown is not None and len(rows) > shown else ""


def printable(text: str) -> str:
    """Spell out control characters, so that no terminal or file format acts on them."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def is_missing(value: Cell) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell_text(value: Cell, column: Column) -> str:
    if value is None or is_missing(value):
        return MISSING
    if isinstance(value, str) or math.isinf(value):
        return printable(str(value))
    return format(round(value) if column.format.endswith("d") else value, column.format)


def bar_shares(table: Table, index: int) -> list[float]:
    """Return each row's size in one column, as a fraction of the largest."""
    cells = (row[index] for row in table.rows)
    sizes = [abs(cell) if isinstance(cell, int | float) and math.isfinite(cell) else 0.0 for cell in cells]
    largest = max(sizes, default=0) or 1
    return [size / largest for size in sizes]
