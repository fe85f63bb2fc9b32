"""Every column of one of `msprof op`'s small CSV files, row by row."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fusebench.errors import InputError
from fusebench.profiles.readers.csv_rows import CsvFile, bare

_TEXT = frozenset({"op name", "op type", "sub_block_id", "instr", "pipe", "detail", "code", "addr", "pid"})


@dataclass(frozen=True)
class Row:
    path: Path
    texts: dict[str, str]
    numbers: dict[str, float]
    """Both are keyed by the title in lower case, and lack what is missing."""

    def integer(self, column: str) -> int | None:
        return int(self.numbers[column]) if column in self.numbers else None

    def count(self, column: str) -> int:
        value = self.numbers.get(column, -1)
        if value < 0 or value != int(value):
            row = next(iter(self.texts.values()), "")[:60]
            raise InputError(f"{self.path}: the row '{row}' has no whole number under '{column}'.")
        return int(value)


def read_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """Read a file with the `required` titles, in lower case. An added column of remarks is passed over."""
    header = CsvFile(path, {title: [title] for title in required}, required).header
    joiner = " " if " " in required[0] else "_"
    spellings = {bare(title): title for title in (*required, *_TEXT)}
    titles = [spellings.get(bare(title)) or _tidy(title, joiner) for title in header if bare(title)]
    numeric = [title for title in titles if title not in _TEXT and _is_counter(title)]
    textual = [title for title in titles if title in _TEXT]
    table = CsvFile(path, {title: [title] for title in (*numeric, *textual)}, required).read(numeric)
    texts = {title: table.raw(title) for title in textual}
    numbers = {title: table.numbers(title).tolist() for title in numeric}
    if table.damaged_lines:
        raise InputError(
            f"{path}, line {table.damaged_lines[0]}: the row does not have the header's columns. "
            "The file is cut short or was edited: collect it again, or remove the row."
        )
    return [
        Row(
            path,
            {title: cells[at] for title, cells in texts.items() if cells[at] not in ("", "NA", "N/A")},
            {title: cells[at] for title, cells in numbers.items() if not math.isnan(cells[at])},
        )
        for at in range(len(table))
    ]


def _tidy(title: str, joiner: str) -> str:
    """Write a title as the tool does, in lower case: OpBasicInfo joins words by spaces, the others by _."""
    text = unicodedata.normalize("NFKC", title).lower().replace("μ", "u")
    return joiner.join(re.split(r"[\s_]+", text.strip())).replace(f"{joiner}(", "(")


def _is_counter(title: str) -> bool:
    return (
        "_" in title or "(" in title or title == "cycles" or title.endswith((" dim", " num", " id", " freq"))
    )
