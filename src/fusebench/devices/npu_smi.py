"""The text that `npu-smi` prints: the `info` table, the `-m` map and the `-t` listings.

Whatever a line does not clearly say is None. No input raises.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

from fusebench.devices.readings import DeviceProcess, Reading

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,6})?"
_PAIR = re.compile(rf"(?<![\w.])({_NUMBER}) ?/ ?({_NUMBER})(?![\w.])")
_BUS = re.compile(r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]|NA")
_MAP_COLUMNS = re.compile(r"NPU ID|Slot ID|Chip ID|Chip Logic ID|Chip Phy-ID|Chip Name")
_MAX_LINE = 1000


@dataclass(frozen=True)
class Chip:
    card: int
    chip: int
    name: str
    device_id: int | None
    """The table's `Device` or `Phy-ID`."""
    reading: Reading


@dataclass(frozen=True)
class Info:
    version: str | None
    chips: list[Chip]


@dataclass(frozen=True)
class MappedChip:
    card: int
    chip: int
    logical_id: int
    physical_id: int | None
    name: str


def parse_info(text: str) -> Info:
    """Parses `npu-smi info`, which has two lines a chip and then perhaps a table of processes."""
    rows = [
        [" ".join(cell.split()) for cell in line[1:-1].split("|")]
        for line in _lines(text)
        if line.startswith("|") and line.endswith("|")
    ]
    split = next((at for at, row in enumerate(rows) if "Process id" in row), len(rows))
    chips = [chip for pair in pairwise(rows[:split]) if (chip := _chip(*pair))]
    if split < len(rows):
        processes = _processes(rows[split], rows[split + 1 :])
        chips = [
            replace(chip, reading=replace(chip.reading, processes=tuple(processes[chip.card, chip.chip])))
            for chip in chips
        ]
    version = re.search(r"Version: ([\w.+-]+)", rows[0][0]) if rows else None
    return Info(version[1] if version else None, chips)


def _chip(first: list[str], second: list[str]) -> Chip | None:
    if len(first) < 3 or len(second) < 3 or not _BUS.fullmatch(second[-2]):
        return None
    card_text, _, name = " ".join(first[:-2]).partition(" ")
    card = _integer(card_text)
    # Where a card is one chip, the newest tables leave the chip's cell empty.
    chip, *others = map(_integer, " ".join(second[:-2]).split() or ["0"])
    if card is None or chip is None or not name or ":" in first[-2]:
        return None
    power, temperature = _leading(first[-1], 2)
    # The last pair is the HBM where there is any, and otherwise the only memory.
    pair = re.search(f"{_PAIR.pattern}$", second[-1])
    used, total = pair.groups() if pair else ("", "")
    reading = Reading(
        utilization_pct=_leading(second[-1], 1)[0],
        memory_used_mb=number(used) if number(total) else None,
        memory_total_mb=number(total) or None,
        temperature_c=temperature,
        power_w=power,
        health=first[-2] or None,
    )
    return Chip(card, chip, name, (others or [None])[0], reading)


def _leading(cell: str, count: int) -> list[float | None]:
    """Returns the values before a cell's pairs. If one is blank, there is no telling which."""
    words = _PAIR.split(cell)[0].split()
    return [number(word) for word in words[:count]] if len(words) >= count else [None] * count


def _processes(header: list[str], rows: list[list[str]]) -> dict[tuple[int, int], list[DeviceProcess]]:
    found = defaultdict(list)
    for row in rows:
        cells = dict(zip(header, row, strict=False))
        card, chip, *_ = map(_integer, [*row[0].split(), "0", "0"])
        pid = _integer(cells.get("Process id", ""))
        if row[0] and card is not None and chip is not None and pid is not None:
            # A name may hold the separator, which shifts the cells after it.
            cells = cells if len(row) == len(header) else {}
            inner = _integer(cells.get("Process id in container", ""))
            found[card, chip].append(DeviceProcess(pid, cells.get("Process name") or None, inner))
    return found


def parse_map(text: str) -> list[MappedChip]:
    """Parses `npu-smi info -m` into the chips that compute, in the order of their logical ids."""
    columns: list[str] = []
    chips = []
    for line in _lines(text):
        if "Chip Name" in line and "Chip ID" in line:
            columns = _MAP_COLUMNS.findall(line)
            continue
        cells = dict(zip(columns, line.split(None, len(columns) - 1), strict=False))
        card, chip, logical, physical = (
            _integer(cells.get(column, ""))
            for column in ("NPU ID", "Chip ID", "Chip Logic ID", "Chip Phy-ID")
        )
        if "Chip Logic ID" not in columns:
            # A 950 has one chip a card, and lists no logical ids.
            logical = card
        if card is not None and chip is not None and logical is not None:
            chips.append(MappedChip(card, chip, logical, physical, cells.get("Chip Name", "")))
    return sorted(chips, key=lambda chip: chip.logical_id)


def parse_listing(text: str) -> dict[int, dict[str, str]]:
    """Parses `npu-smi info -t TYPE` by chip.

    `Chip ID` opens a block in some types and closes it in others.
    """
    chips: dict[int, dict[str, str]] = {}
    for block in re.split(r"\n{2,}", "\n".join(_lines(text))):
        pairs = (line.partition(":") for line in block.split("\n"))
        values = {key.strip(): value.strip() for key, colon, value in pairs if colon}
        if (chip := _integer(values.pop("Chip ID", ""))) is not None:
            chips.setdefault(chip, {}).update(values)
    return chips


def board_name(text: str) -> str | None:
    """Reads a name such as Ascend910_9382 from `npu-smi info -t board`, if that has an `NPU Name`."""
    values = dict(re.findall(r"(Chip|NPU) Name\s*: *(\w+)", text))
    whole = len(values) == 2 and "NA" not in values.values()
    return f"{values['Chip']}_{values['NPU']}" if whole else None


def listed_reading(values: dict[str, str]) -> Reading:
    """Reads a chip's blocks from `-t usages` and `-t common`, which give memory only in whole percent."""
    memory = next(
        (kind for kind in ("HBM", "DDR", "Memory") if number(values.get(f"{kind} Capacity(MB)", ""))), ""
    )
    total = number(values.get(f"{memory} Capacity(MB)", ""))
    rate = number(values.get(f"{memory} Usage Rate(%)", ""))
    return Reading(
        utilization_pct=number(values.get("Aicore Usage Rate(%)", "")),
        memory_used_mb=None if total is None or rate is None else total * rate / 100,
        memory_total_mb=total,
        temperature_c=number(values.get("Temperature(C)", "")),
        power_w=number(values.get("NPU Real-time Power(W)", "")),
        health=values.get("Health Status") or values.get("Health"),
    )


def number(text: str) -> float | None:
    return float(text) if re.fullmatch(f"-?{_NUMBER}", text) else None


def _integer(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else None


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.lstrip("\ufeff").splitlines() if len(line) <= _MAX_LINE]
