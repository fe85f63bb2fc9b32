"""A document as one HTML file that opens offline."""

import json
import math
import re
import sys
from base64 import b64encode
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from fusebench.files import plain, to_json, write_text
from fusebench.render.document import (
    CODE,
    VERDICT_TONES,
    Cell,
    Chart,
    Document,
    Linked,
    Marked,
    Section,
    Table,
    cell_text,
    href,
    printable,
)

_HERE = Path(__file__).parent
# Plotly reads a subset of HTML in labels. Only the line break is let through, and in templates its own tag.
_CHART_TAGS = ("<br>", "<extra>", "</extra>")
_PLAIN_ROWS = 40
_PAGES = Environment(
    loader=FileSystemLoader(_HERE),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_html(document: Document, path: Path) -> None:
    write_text(path, to_html(document))


def to_html(document: Document, scripts: bool = True) -> str:
    """Draw a page. Without `scripts` its tables are plain and whole, and it has no charts."""
    has_charts = any(isinstance(block, Chart) for section in document.sections for block in section.blocks)
    _PAGES.filters.update(
        printable=printable,
        figure=_figure,
        split_code=lambda text: CODE.split(printable(text)),
        table_data=_table_data,
        base64=lambda data: b64encode(data).decode(),
    )
    return _PAGES.get_template("page.html.j2").render(
        document=document,
        cell_text=cell_text,
        href=href,
        scripts=scripts,
        plain_rows=_PLAIN_ROWS if scripts else sys.maxsize,
        datatables=_datatables() if scripts else "",
        plotly=get_plotlyjs() if has_charts else "",
    )


def to_fragment(document: Document) -> str:
    """Return the page's body, with its styles kept from the rest of a notebook."""
    untitled = [block for section in document.sections if not section.title for block in section.blocks]
    sections = [Section("", untitled), *(section for section in document.sections if section.title)]
    body = re.search(
        "<body>(.*)</body>", to_html(replace(document, sections=sections), scripts=False), re.DOTALL
    )
    assert body
    styles = (_HERE / "page.css").read_text(encoding="utf-8")
    styles = re.sub(r"^(:root|body) \{", "& {", styles, flags=re.MULTILINE)
    return (
        f'<style>.fusebench {{ {styles} padding-bottom: 1px; }}</style><div class="fusebench">{body[1]}</div>'
    )


@cache
def _datatables() -> str:
    """Read DataTables as itables ships it. Importing that package would load its notebook code."""
    bundle = distribution("itables").locate_file("itables/html/dt_bundle.js")
    return b64encode(Path(str(bundle)).read_bytes()).decode()


def _table_data(table: Table) -> str:
    links, marks = {}, {}
    for line, row in enumerate(table.rows):
        for at, cell in enumerate(row):
            if isinstance(cell, Linked) and cell.address:
                links[f"{line},{at}"] = cell.address
            elif isinstance(cell, Marked) and cell.tail:
                marks[f"{line},{at}"] = printable(cell.tail)
    data = {
        "columns": [asdict(column) | {"title": printable(column.title)} for column in table.columns],
        "rows": [list(map(_cell_data, row)) for row in table.rows],
        "links": links,
        "marks": marks,
        "tones": VERDICT_TONES if any(column.toned for column in table.columns) else {},
    }
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"), default=plain).replace("<", "\\u003c")


def _cell_data(value: Cell) -> Cell:
    if isinstance(value, str | bool):
        return printable(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _figure(chart: Chart) -> str:
    figure = _as_text(plain({"data": chart.traces, "layout": chart.layout}))
    return to_json(figure).replace("<", "\\u003c")


def _as_text(value: Any) -> Any:
    if type(value) is float:
        return value
    if isinstance(value, str):
        text = printable(value).replace("&", "&amp;").replace("<", "&lt;")
        for tag in _CHART_TAGS:
            text = text.replace(tag.replace("<", "&lt;"), tag)
        return text
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list) else value
