"""Tables as the sheets of a workbook. Text is always written as text, never as a formula or link."""

import math
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.formatting.rule import ColorScale, DataBar, FormatObject, Rule
from openpyxl.styles import Alignment, Border, Color, Font, PatternFill, Side
from openpyxl.utils import get_column_letter

from fusebench.files import atomic
from fusebench.render.document import MISSING, Cell, Column, Table, cell_text, is_missing, printable

_MAX_ROWS = 1_048_576
_MAX_TITLE_CHARS = 31
_ROWS_FOR_WIDTH = 30
_FONT: dict[str, Any] = {"name": "Calibri", "size": 11}
_BAR, _GAIN, _LOSS = Color("FF9DB9F2"), Color("FF9FD9B0"), Color("FFF2ABAB")
_HEADER = {
    "font": Font(bold=True, **_FONT),
    "fill": PatternFill("solid", "FFE8EDF4"),
    "border": Border(bottom=Side("thin")),
}
# Spreadsheets read this as the escape of one character.
_ESCAPE = re.compile("_(?=x[0-9a-fA-F]{4}_)")


@contextmanager
def workbook(path: Path) -> Iterator[Workbook]:
    """Yield a write-only workbook that appears at `path` once it is whole."""
    book = Workbook(write_only=True)
    try:
        yield book
        for sheet in book:
            sheet.close()
    except BaseException as error:
        # Each sheet goes to a temporary file. One left open would print a traceback when it is collected.
        for sheet in book:
            with suppress(Exception):
                sheet.close()
        if isinstance(error, OSError):
            error.filename = error.filename or tempfile.gettempdir()
        raise
    with atomic(path) as partial:
        book.save(partial)


def write_xlsx(tables: Iterable[Table], path: Path) -> None:
    with workbook(path) as book:
        for table in tables:
            add_sheet(book, table)


def new_sheet(book: Workbook, title: str, widths: Iterable[int]) -> Any:
    """Add a sheet that prints on the width of one page."""
    sheet = book.create_sheet(_free_title(book, title))
    for at, width in enumerate(widths, 1):
        sheet.column_dimensions[get_column_letter(at)].width = width
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    return sheet


def new_cell(sheet: Any, value: Cell = None, **style: object) -> Any:
    cell = WriteOnlyCell(sheet, _inert(value) if isinstance(value, str) else value)
    if isinstance(value, str):
        # openpyxl takes =1+1 for a formula, and #REF! for an error.
        cell.data_type = "s"
    for name, setting in style.items():
        setattr(cell, name, setting)
    return cell


def _inert(text: str) -> str:
    return _ESCAPE.sub("_x005F_", printable(text))


def add_sheet(book: Workbook, table: Table) -> None:
    """Add one sheet: the header in row 1, the data below it, and the table's note beside them."""
    columns, rows = table.columns, table.rows[: _MAX_ROWS - 1]
    note = table.note + (f" Cut to the first {len(rows):,} rows." if len(rows) < len(table.rows) else "")
    sheet = new_sheet(book, table.title, (_column_width(table, at) for at in range(len(columns))))
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{len(rows) + 1}"
    # The indent keeps a title clear of its filter button.
    aligned = Alignment(), Alignment("right", indent=2)
    titles = [
        new_cell(sheet, column.title, alignment=aligned[bool(column.format)], **_HEADER) for column in columns
    ]
    beside = [None, new_cell(sheet, note.strip(), font=Font(italic=True, **_FONT))] if note else []
    sheet.append([*titles, *beside])
    # A cell is written as it is appended, so one of each style serves every row: styling is slow.
    # Each must have a style, or openpyxl takes it over for the next value.
    right = Alignment("right")
    missing = new_cell(sheet, MISSING, font=Font(color="FF808080", **_FONT), alignment=right)
    numbers = [new_cell(sheet, number_format=_number_format(column), alignment=right) for column in columns]

    def cell(value: Cell, number: Any) -> Any:
        if value is None or is_missing(value):
            return missing
        if isinstance(value, str | bool) or math.isinf(value):
            text = str(value)
            return (
                new_cell(sheet, text, quotePrefix=True)
                if text.startswith(("=", "#"))
                else _inert(text) or None
            )
        number.value = value
        return number

    for row in rows:
        sheet.append(cell(value, number) for value, number in zip(row, numbers, strict=True))
    for at, column in enumerate(columns):
        if column.bar and rows:
            cells = "{0}2:{0}{1}".format(get_column_letter(at + 1), len(rows) + 1)
            sheet.conditional_formatting.add(cells, _bars([row[at] for row in rows]))


def _bars(values: list[Cell]) -> Rule:
    finite = [0, *(value for value in values if isinstance(value, int | float) and math.isfinite(value))]
    size = float(max(map(abs, finite)))
    if min(finite) < 0:
        # openpyxl's bars have no axis, so the largest loss would get the shortest. A shade shows size.
        ends = [FormatObject("num", end) for end in (-size, 0, size)]
        return Rule("colorScale", colorScale=ColorScale(ends, [_LOSS, Color("FFFFFFFF"), _GAIN]))
    ends = [FormatObject("num", end) for end in (0, size or 1)]
    return Rule("dataBar", dataBar=DataBar(minLength=0, maxLength=100, cfvo=ends, color=_BAR))


def _column_width(table: Table, at: int) -> int:
    column = table.columns[at]
    widths = [_width(cell_text(row[at], column)) for row in table.rows[:_ROWS_FOR_WIDTH]]
    return min(70, max([_width(column.title) + 2, *widths]) + 3)


def _width(text: str) -> int:
    return len(text) + sum(ord(character) > 0x2E7F for character in text)


def _number_format(column: Column) -> str:
    spec = re.fullmatch(r"(\+?)(,?)(?:\.(\d+))?([dfe%])", column.format)
    if not spec:
        return "General"
    sign, grouped, places, kind = spec.groups()
    digits = ("#,##0" if grouped else "0") + ("." + "0" * int(places) if int(places or 0) else "")
    digits += {"e": "E+00", "%": "%"}.get(kind, "")
    return f"+{digits};-{digits};{digits}" if sign else digits


def _free_title(book: Workbook, title: str) -> str:
    taken = {name.lower() for name in book.sheetnames} | {"history"}  # Excel reserves the last.
    base = re.sub(r"[\[\]:*?/\\'\s]+", " ", printable(title)).strip() or "Sheet"
    name, number = base[:_MAX_TITLE_CHARS], 1
    while name.lower() in taken:
        number += 1
        name = f"{base[: _MAX_TITLE_CHARS - 1 - len(str(number))]} {number}"
    return name
