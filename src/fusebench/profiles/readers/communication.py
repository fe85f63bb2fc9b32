"""communication.json and communication_matrix.json, whose times are milliseconds and sizes decimal MB."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fusebench.errors import InputError
from fusebench.files import read_json
from fusebench.profiles.readers.ascend_text import number_after
from fusebench.profiles.tables import Links, Schema, Table, Transfers, mapped


@contextmanager
def _laid_out(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise InputError(f"{path}: not laid out as a profiler's {name}.") from None


def _calls(path: Path) -> Iterator[tuple[int, str, Any]]:
    for step, groups in read_json(path, saved=True).items():
        for group in groups.values():
            for name, call in group.items():
                yield number_after("step", step), name, call


def _table(schema: Schema, rows: Sequence[tuple[Any, ...]]) -> Table:
    return schema(**dict(zip(schema.columns, zip(*rows, strict=True), strict=False)))


def read_communication(path: Path) -> Table:
    rows = []
    with _laid_out(path, "communication.json"):
        for step, name, call in _calls(path):
            if name.startswith("Total"):
                continue
            times = call["Communication Time Info"]
            spent = [times.get(f"{key} Time(ms)", np.nan) * 1e3 for key in ("Elapse", "Wait", "Transit")]
            rows.append((name, "", step, *spent, np.nan))
            for link, used in call.get("Communication Bandwidth Info", {}).items():
                transit_us, size_mb = used["Transit Time(ms)"] * 1e3, float(used["Transit Size(MB)"])
                rows.append((name, link, step, np.nan, np.nan, transit_us, size_mb))
        return _table(Transfers, rows)


def read_matrix(path: Path) -> Table:
    rows = []
    with _laid_out(path, "communication_matrix.json"):
        for step, key, pairs in _calls(path):
            name, _, group = key.partition("@")
            for pair, used in pairs.items():
                source, target = map(int, pair.split("-"))
                figures = float(used["Transit Size(MB)"]), used["Transit Time(ms)"] * 1e3
                rows.append((name, group, str(used["Transport Type"]), step, source, target, *figures))
        return each_transfer_once(_table(Links, rows))


def each_transfer_once(links: Table) -> Table:
    """Keep the rows that count each transfer once.

    Newer profilers list a few samples of each kind of collective and its total; older ones every call.
    """
    totals = mapped(links.name, lambda name: name.endswith("-total"), bool)
    calls = mapped(links.name, lambda name: not name.startswith("Total"), bool)
    return links[totals if totals.any() else calls].reset_index(drop=True)


def groups_in(info: dict[str, Any]) -> dict[str, list[int]]:
    """Read the ranks of each group in profiler_metadata.json, by the number that the tables call it."""
    groups = info.get("parallel_group_info")
    found = {}
    for name, group in groups.items() if isinstance(groups, dict) else ():
        ranks = group.get("global_ranks") if isinstance(group, dict) else None
        if isinstance(ranks, list) and all(isinstance(rank, int) for rank in ranks):
            found[str(_hashed(name, 29) << 32 | _hashed(name, 131))] = ranks
    return found


def _hashed(name: str, base: int) -> int:
    """Return half of the number that CANN makes of a group's name."""
    return sum(ord(letter) * pow(base, at, 1 << 32) for at, letter in enumerate(reversed(name))) % (1 << 32)
