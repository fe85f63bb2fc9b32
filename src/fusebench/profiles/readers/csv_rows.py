"""A profiler's CSV file, whether as it was written or as a spreadsheet saved it again."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fusebench.errors import InputError
from fusebench.files import reading
from fusebench.profiles.readers.signatures import describe_other_format
from fusebench.profiles.tables import UNKNOWN, Array, mapped, nanoseconds
from fusebench.worker.text import encoding_of

_HEAD_BYTES = 1 << 16
_MAX_ROW_BYTES = 4 << 20
_LINES_ABOVE_HEADER = 30
_MISSING = ("", "N/A", "NA", "n/a", "na", "#N/A", "-", "None", "null", "NULL", "nan", "NaN")
_TOTAL_LABEL = r"(?i)^((grand |sub)?totals?:?|sum|合计|总计|汇总)$"
_KERNEL_KEYS = ("name", "type", "core", "start")
_GROUPING = str.maketrans("．，", ".,", " \u00a0\u202f'’")
# A number that can be read one way only, when `{0}` is the decimal mark and `{1}` the other.
_PROOF = r"^-?(\d*{0}(\d\d?|\d{{4,}}|\d+[eE].*)|(0|\d{{4,}}){0}\d+|.*{1}\d{{3}}({0}\d+|{1}\d{{3}}))%?$"
# Spreadsheets show, and then save, an epoch timestamp as 1.69953E+15.
_FEW_DIGITS = r"(?i)^\d([.,]\d{0,12})?E\+0*1\d$"
_ROUND_NS = 10**11

Aliases = Mapping[str, Sequence[str]]


class NoHeaderError(InputError):
    """The file is empty, or some other table."""


def bare(title: str) -> str:
    """Return a column's title without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", title.lower().replace("µ", "u").replace("μ", "u"))


class CsvFile:
    """`columns` maps our key to the titles it goes by. The header is the first line with all `required`."""

    def __init__(self, path: Path, columns: Aliases, required: Sequence[str]) -> None:
        self.path, self._lists_kernels = path, "core" in columns
        with reading(path), path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        self._encoding = encoding_of(head)
        lines = re.split(r"\r\n|\r|\n", head.decode(self._encoding, "replace"), maxsplit=_LINES_ABOVE_HEADER)
        for self._header_line, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1):
            for self.delimiter in ",;\t|":
                self.header = self._split(line)
                found = [bare(title) for title in self.header]
                self.positions = {
                    key: found.index(bare(title))
                    for key, titles in columns.items()
                    for title in reversed(titles)
                    if bare(title) in found
                }
                if all(key in self.positions for key in required):
                    self.titles = {key: self.header[at].strip() for key, at in self.positions.items()}
                    if twins := [key for key, at in self.positions.items() if found.count(found[at]) > 1]:
                        raise InputError(
                            f"{path}: two columns are called '{self.titles[twins[0]]}'. Remove one."
                        )
                    return
        wanted = ", ".join(f"'{columns[key][0]}'" for key in required)
        cause = describe_other_format(path) or f"no header with the columns {wanted} in its first lines."
        raise NoHeaderError(f"{path}: {cause}")

    def _split(self, line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True), [])
        except csv.Error:
            return []

    def read(self, numeric: Sequence[str]) -> "Rows":
        """Read the rows that hold data. The decimal mark is told from the `numeric` columns."""
        used = sorted({0, *self.positions.values()})
        table, ragged = self._parse(used)
        widths = np.full(len(table), len(self.header))
        lines = np.setdiff1d(np.arange(len(table) + len(ragged)) + self._header_line + 1, list(ragged))
        if ragged:
            padded = [self._pad(row) for row in ragged.values()]
            more = {str(at): pa.array([row[at] for row, _ in padded], pa.string()) for at in used}
            lines, widths = np.append(lines, list(ragged)), np.append(widths, [width for _, width in padded])
            order = np.argsort(lines)
            table, lines, widths = (
                pa.concat_tables([table, pa.table(more)]).take(order),
                lines[order],
                widths[order],
            )
        cells = dict(zip(used, self._decoded(table.columns), strict=True))
        data = ~self._decoration(cells, lines, widths == len(self.header))
        damaged = data & (widths != len(self.header))
        # A row that lacks only its last cells has lost at most counters.
        essential = self.positions.get("duration", max(self.positions.values()))
        data &= ~damaged | ((essential < widths) & (widths < len(self.header)))
        columns = {key: cells[at].filter(data) for key, at in self.positions.items()}
        return Rows(self, columns, lines[data], lines[damaged].tolist(), numeric)

    def _parse(self, used: list[int]) -> tuple[Any, dict[int, list[str]]]:
        """Return the `used` columns of the rows that have the header's width, and the other rows by line."""
        ragged = {}

        def set_aside(row: Any) -> str:
            ragged[row.number] = self._split(row.text)
            return "skip"

        # Latin-1 passes every byte through, so that the encoding can be told from all the names afterwards.
        encoding = self._encoding if self._is_wide else "latin-1"
        names = list(map(str, range(len(self.header))))
        try:
            table = pyarrow.csv.read_csv(
                pa.input_stream(pa.OSFile(os.fsencode(self.path))),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_MAX_ROW_BYTES,
                    skip_rows=self._header_line - 1,
                    column_names=names,
                    encoding=encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(map(str, used)), column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except (pa.ArrowInvalid, UnicodeError) as error:
            long = f"a row is longer than {_MAX_ROW_BYTES >> 20} MB, or a quotation mark is never closed"
            raise InputError(
                f"{self.path}: not valid CSV ({long if 'straddl' in str(error) else error})."
            ) from None
        return (table if ragged.pop(self._header_line, None) else table[1:]), ragged

    @property
    def _is_wide(self) -> bool:
        return self._encoding.lower().startswith(("utf-16", "utf-32"))

    def _pad(self, row: list[str]) -> tuple[list[str], int]:
        """Pad a row, and count its sound cells. The last cell of a short row may have been cut."""
        width = len(self.header)
        if len(row) > width:
            return row, len(row) if any(row[width:]) else width
        if "".join(self.header[len(row) :]).strip():
            return [*(row[:-1] or row), *[""] * width], len(row) - 1
        return [*row, *[""] * width], width

    def _decoded(self, columns: list[Any]) -> list[Any]:
        """Decode and trim the cells. Only the few that are not plain ASCII pass through Python."""
        columns = [column.combine_chunks() for column in columns]
        odd = [pc.invert(pc.ascii_is_printable(pc.ascii_trim_whitespace(column))) for column in columns]
        odd = [pc.or_(mask, pc.starts_with(column, ' "')) for mask, column in zip(odd, columns, strict=True)]
        texts = {
            text
            for column, mask in zip(columns, odd, strict=True)
            for text in column.filter(mask).unique().to_pylist()
        }
        source = "utf-8" if self._is_wide else "latin-1"
        sample = "".join(f"{text}," for text in sorted(texts)).encode(source)
        encoding = source if self._is_wide or not texts else encoding_of(sample)

        def decode(text: str) -> str:
            decoded = text.encode(source).decode(encoding, "backslashreplace").replace("\0", "\\x00")
            return "".join(self._split(decoded)) if text.startswith(' "') else decoded

        for at, mask in enumerate(odd):
            if len(cells := columns[at].filter(mask)):
                decoded = pa.array(mapped(cells.to_numpy(zero_copy_only=False), decode), pa.string())
                columns[at] = pc.replace_with_mask(columns[at], mask, decoded)
        return [pc.utf8_trim_whitespace(column) for column in columns]

    def _decoration(self, cells: dict[int, Any], lines: Array, whole: Array) -> Array:
        """Find blank rows, comments, sums that someone added, and the header once more."""
        filled = {at: np.asarray(pc.not_equal(column, "")) for at, column in cells.items()}
        others = [at for at in cells if at]
        # A file that was appended to another brings its byte order mark along, so the first cell may differ.
        header = np.all([np.asarray(pc.equal(cells[at], self.header[at].strip())) for at in others], axis=0)
        found: Array = header | _matches(cells[0], "^(#|```)") | _matches(cells[0], _TOTAL_LABEL)
        found |= ~np.any([filled[at] for at in others], axis=0) & (whole | ~filled[0])
        if self._lists_kernels:
            # A sum may have any label, anywhere, or none. A kernel has more than a name.
            keys = [self.positions[key] for key in _KERNEL_KEYS if key in self.positions]
            labels = sum(filled[at] & ~_matches(cells[at], _TOTAL_LABEL) for at in keys)
            found |= whole & (labels < (2 if len(keys) == len(_KERNEL_KEYS) else ~filled[0]))
        found &= ~_matches(cells[0], r"^\d")
        data = np.flatnonzero(~found)
        for row in data[1:][np.diff(np.cumsum(header & found)[data]) > 0]:
            if all(column[row] == column[data[0]] for column in cells.values()):
                raise InputError(
                    f"{self.path}, line {lines[row]}: the table starts over, so rows would count twice. "
                    "Remove the second copy."
                )
        return found


def _matches(cells: Any, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(cells, pattern))


class Rows:
    """The rows of a file, by column. A column that the file lacks reads as missing values."""

    def __init__(
        self,
        file: CsvFile,
        columns: dict[str, Any],
        lines: Array,
        damaged_lines: list[int],
        numeric: Sequence[str],
    ) -> None:
        self.file, self.damaged_lines, self.rounded_times = file, damaged_lines, False
        self._columns, self._lines = columns, lines
        self._decimal_comma = self._find_decimal_mark([key for key in numeric if key in columns])

    def __len__(self) -> int:
        return len(self._lines)

    def raw(self, key: str) -> list[str]:
        return self._columns[key].to_pylist() if key in self._columns else [""] * len(self)

    def text(self, key: str) -> Array:
        if key not in self._columns:
            return np.full(len(self), "", object)
        cells = self._columns[key].dictionary_encode()
        distinct = ["" if cell in ("N/A", "#N/A") else cell for cell in cells.dictionary.to_pylist()]
        texts: Array = np.array(distinct, object)[cells.indices.to_numpy()]
        return texts

    def numbers(self, key: str) -> Array:
        if key not in self._columns:
            return np.full(len(self), np.nan)
        cells = self._columns[key]
        values = None
        if not self._decimal_comma:
            with suppress(pa.ArrowInvalid):
                values = np.asarray(
                    pc.if_else(pc.is_in(cells, pa.array(_MISSING)), "nan", cells).cast("double")
                )
        if values is None:
            values = np.array([self._number(key, at, cell) for at, cell in enumerate(self.raw(key))])
        return np.where(np.isinf(values), np.nan, values)

    def integers(self, key: str) -> Array:
        values = self.numbers(key)
        return np.where((values >= 0) & (values < 2**53), values, UNKNOWN).astype(np.int64)

    def times(self, key: str) -> Array:
        if key not in self._columns:
            return np.full(len(self), UNKNOWN)
        cells = self.raw(key)
        times = nanoseconds(cells)
        for at in np.flatnonzero(times == UNKNOWN):
            times[at] = nanoseconds([self._ungrouped(cells[at])])[0]
        given = times[times != UNKNOWN]
        # The next program to save a rounded timestamp writes the lost digits as zeros.
        zeros = len(given) > 1 and given.min() > 0 and not (given % _ROUND_NS).any()
        if zeros or _matches(self._columns[key], _FEW_DIGITS).any():
            self.rounded_times = True
            return np.full(len(self), UNKNOWN)
        return times

    def _ungrouped(self, cell: str) -> str:
        cell = cell.translate(_GROUPING)
        return cell.replace(".", "").replace(",", ".") if self._decimal_comma else cell.replace(",", "")

    def _where(self, key: str, at: int) -> str:
        cell = self._columns[key][at].as_py()[:40]
        return f"{self.file.path}, line {self._lines[at]}: '{cell}' under '{self.file.titles[key]}'"

    def _number(self, key: str, at: int, cell: str) -> float:
        if cell in _MISSING:
            return np.nan
        if "," in cell and self._decimal_comma is None:
            raise InputError(
                f"{self._where(key, at)} is ambiguous: the comma may mark decimals or thousands. "
                "Save the file with a decimal point and no thousands separator."
            )
        plain = self._ungrouped(cell)
        try:
            return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
        except ValueError:
            raise InputError(
                f"{self._where(key, at)} is not a number. Correct it, or export the profile again."
            ) from None

    def _find_decimal_mark(self, numeric: list[str]) -> bool | None:
        """Tell whether it is a comma. None means that no number settles it."""
        has_commas = any(pc.any(pc.match_substring(self._columns[key], ",")).as_py() for key in numeric)
        # Semicolons are the sign of a locale in which a point groups thousands.
        if not has_commas and self.file.delimiter != ";":
            return False
        keys = numeric if has_commas else [*numeric, "start"]
        cells = "\n".join(cell for key in keys for cell in self.raw(key)).translate(_GROUPING)
        comma = re.search(_PROOF.format(",", r"\."), cells, re.MULTILINE)
        point = re.search(_PROOF.format(r"\.", ","), cells, re.MULTILINE)
        if comma and point:
            raise InputError(
                f"{self.file.path}: has both decimal commas ({comma[0]}) and decimal points ({point[0]}). "
                "Save it with one of them."
            )
        if comma or point:
            return bool(comma)
        for key in () if has_commas else numeric:
            if len(doubtful := np.flatnonzero(_matches(self._columns[key], r"^-?\d{1,3}\.\d{3}$"))):
                raise InputError(
                    f"{self._where(key, doubtful[0])} is ambiguous: in a file with semicolons the point may "
                    "mark decimals or thousands. Save the file with commas between the cells, a decimal "
                    "point and no thousands separator."
                )
        return None
