"""The CSV files of one launch under `msprof op`, as each core's counters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fusebench.custom_kernels.rows import Row, read_rows
from fusebench.errors import InputError
from fusebench.files import natural_key

TIME = "time(us)"


@dataclass(frozen=True)
class BasicInfo:
    name: str | None = None
    kind: str | None = None
    duration_us: float | None = None
    block_dim: int | None = None
    mix_block_dim: int | None = None
    device_id: int | None = None
    frequency_mhz: float | None = None
    rated_frequency_mhz: float | None = None

    @property
    def cores(self) -> int | None:
        return self.block_dim and self.block_dim + (self.mix_block_dim or 0)


@dataclass(frozen=True)
class Core:
    block: int
    sub_block: str
    counters: dict[str, dict[str, float]] = field(default_factory=dict)
    """By the kind of file, then by column, in lower case and without its aic_ or aiv_. None are missing."""

    @property
    def kind(self) -> str:
        """Return cube or vector, or `core` on a chip whose cores do both."""
        return next((kind for kind in ("cube", "vector") if self.sub_block.startswith(kind)), "core")

    @property
    def label(self) -> str:
        return f"{self.block} {self.sub_block}".strip()

    @property
    def time_us(self) -> float | None:
        return self.value(TIME)

    def value(self, column: str) -> float | None:
        """Return a counter from the first file that has it, starting with PipeUtilization."""
        return next((group[column] for group in self.counters.values() if column in group), None)


def read_basic_info(path: Path) -> BasicInfo:
    rows = read_rows(path, ("op name", "task duration(us)"))
    if len(rows) != 1:
        raise InputError(f"{path}: expected one kernel's row, and found {len(rows)}.")
    row = rows[0]
    return BasicInfo(
        name=row.texts.get("op name"),
        kind=(row.texts.get("op type") or "").lower() or None,
        duration_us=row.numbers.get("task duration(us)"),
        block_dim=row.integer("block dim") or row.integer("block num"),
        mix_block_dim=row.integer("mix block dim") or row.integer("mix block num"),
        device_id=row.integer("device id"),
        frequency_mhz=row.numbers.get("current freq"),
        rated_frequency_mhz=row.numbers.get("rated freq"),
    )


def read_cores(files: Mapping[str, Path]) -> list[Core]:
    """Read each core's counters. `files` maps each kind, such as Memory, to its path."""
    cores: dict[tuple[int, str], Core] = {}
    for kind, path in sorted(files.items(), key=lambda item: item[0] != "PipeUtilization"):
        for row in read_rows(path, ("block_id",)):
            key = row.count("block_id"), (row.texts.get("sub_block_id") or "").lower()
            core = cores.setdefault(key, Core(*key))
            if kind in core.counters:
                raise InputError(f"{path}: block {core.label} is listed twice. Keep one row.")
            core.counters[kind] = _counters(row, core.kind)
    return sorted(cores.values(), key=lambda core: (core.block, natural_key(core.sub_block)))


def _counters(row: Row, kind: str) -> dict[str, float]:
    foreign = ("block_id", {"cube": "aiv_", "vector": "aic_"}.get(kind, "block_id"))
    own = {name: value for name, value in row.numbers.items() if not name.startswith(foreign)}
    return {re.sub("^ai[cv]_", "", name): value for name, value in own.items()}
