"""Reading what a program printed or wrote: the time that it reports, and the output to compare."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...worker.errors import WorkloadError
from ...worker.text import encoding_of

MAX_TEXT_BYTES = 64 << 20

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_JSON_START = re.compile(r'\{\s*"|^\[\s*\{', re.MULTILINE)
_MAX_BROKEN_JSON = 1000


def read_text(path: Path, offset: int = 0, name: str = "") -> str:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise WorkloadError(
            f"{name or path.name} is larger than {MAX_TEXT_BYTES >> 20} MB, the limit for text."
        )
    text = data.decode(encoding_of(data), errors="replace")
    return _COLOURS.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def metric_values(text: str, metric: dict[str, Any]) -> list[float]:
    if metric["pattern"] is not None:
        matches = re.finditer(metric["pattern"], text, re.MULTILINE)
        return [_whole_number(match) for match in matches if match[1] is not None]
    parts = re.sub(r"\[(-?\d+)\]", r".\1", metric["key"]).split(".")
    return [_number(value) for document in _documents(text) for value in _values_at(document, parts)]


def metric_seconds(values: list[float], metric: dict[str, Any]) -> float:
    """Make one time of a run's values. A rate becomes the time for one item."""
    counted = values[-1:] if metric["pick"] == "last" else values
    for value in counted:
        if not math.isfinite(value) or value <= 0:
            raise WorkloadError(f"The metric is {value:g}, but a time or a rate must be above 0.")
    times = [
        1 / value if metric["unit"] == "per_s" else value * _SECONDS[metric["unit"]] for value in counted
    ]
    return statistics.median(times) if metric["pick"] == "median" else statistics.fmean(times)


def json_keys(text: str) -> list[str]:
    """Return the top-level keys in `text`, for a message about one that is absent."""
    documents = (document for document in _documents(text) if isinstance(document, dict))
    return list(dict.fromkeys(key for document in documents for key in document))


def _whole_number(match: re.Match[str]) -> float:
    """The number in a match, unless the pattern cut it short, as `[\\d.]+` does to 1.2e-05 or 1,250."""
    taken = match[1]
    before = match.string[max(0, match.start(1) - 2) : match.start(1)]
    after = match.string[match.end(1) : match.end(1) + 5]
    rest = r"\d|\.\d|[eE][-+]?\d" + (r"|,\d" if re.fullmatch(r"\d{1,3}", taken) else "")
    # A comma that the pattern itself spells out is a separator.
    cut_end = match.end() == match.end(1) and re.match(rest, after)
    start = r"(\d|\d\.|\d[eE]|[eE][-+]" + (r"|\d,)$" if match.start() == match.start(1) else ")$")
    if cut_end or (taken[:1].isdigit() and re.search(start, before)):
        raise WorkloadError(
            f"metric.pattern took '{taken}', which is only a part of the number in "
            f"'{before}{taken}{after}'. Use (\\S+) for the number."
        )
    return _number(taken)


def _number(value: object) -> float:
    if isinstance(value, str):
        value = value.strip().rstrip(".,;")
        if re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,}", value):
            value = value.replace(",", "")
        elif re.fullmatch(r"\d{1,3},\d{3}", value):
            raise WorkloadError(
                f"The comma in the metric '{value}' may mark thousands or decimals. "
                "Print it without one; LC_ALL=C under 'env' often does that."
            )
        elif re.fullmatch(r"\d+,\d+", value):
            value = value.replace(",", ".")
    try:
        if isinstance(value, (str, int, float)) and not isinstance(value, bool):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise WorkloadError(f"The metric is not a number: {json.dumps(value, ensure_ascii=False)[:80]}.")


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON object in `text`, which may hold other lines too."""
    decoder, at, broken = json.JSONDecoder(), 0, 0
    while start := _JSON_START.search(text, at):
        try:
            document, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # Past the fault, so that an inner object of a cut-off document is not taken for the whole.
            at, broken = max(error.pos, start.end()), broken + 1
            if broken > _MAX_BROKEN_JSON:
                raise WorkloadError("The text holds too much broken JSON to be searched.") from None
        except (RecursionError, ValueError):
            raise WorkloadError("The JSON is nested too deeply, or holds too long a number.") from None
        else:
            yield document


def _values_at(value: Any, parts: list[str]) -> list[Any]:
    """Follow a dotted key. A list stands for all its items, unless the key's next part is a position."""
    if isinstance(value, list):
        if parts and re.fullmatch(r"-?\d+", parts[0]):
            at = int(parts[0])
            return _values_at(value[at], parts[1:]) if -len(value) <= at < len(value) else []
        return [found for item in value for found in _values_at(item, parts)]
    if not parts:
        return [value]
    if isinstance(value, dict):
        for taken in range(len(parts), 0, -1):  # A key may itself hold dots.
            if (key := ".".join(parts[:taken])) in value:
                return _values_at(value[key], parts[taken:])
    return []
