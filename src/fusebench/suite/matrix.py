"""A suite's matrix as cells, and the record of how far each has got."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

from fusebench import runs
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.inputs import as_stored, keep_inputs
from fusebench.config.loading import config_from_data, load_config, set_value
from fusebench.config.stored import pinned, without_secrets
from fusebench.config.suite import Size, SuiteConfig
from fusebench.config.sweep import point_name, points_of
from fusebench.config.workload import merged
from fusebench.errors import InputError
from fusebench.files import plain, read_json, write_json
from fusebench.result import BenchmarkResult, SuiteResult
from fusebench.suite.kept_cells import CellCheck

logger = logging.getLogger(__name__)

MAX_CELLS = 1000
MODELS = "models.json"
_OWN = "benchmark"

CellStatus = Literal["waiting", "running", "finished", "failed", "crashed", "cancelled"]


@dataclass(frozen=True)
class CellRecord:
    """One entry of `cells` in a suite's result.json."""

    name: str
    model: str
    dtype: str | None
    size: str | None
    variant: str
    config_hash: str
    source_hash: str | None = None
    """Of the source's URL and ref as configured. Only cells that agree on it share a commit."""
    variant_ref: str | None = None
    status: CellStatus = "waiting"
    error: str | None = None
    flow_run_id: str | None = None
    run_id: str | None = None
    run_dir: str | None = None
    host: str | None = None
    report_url: str | None = None
    source: dict[str, Any] | None = None
    comparison: dict[str, Any] | None = None
    resumed: bool = False
    """Its result was taken over from the earlier run."""
    swept: dict[str, Any] | None = None
    """Its point of the sweep."""

    @property
    def is_done(self) -> bool:
        # A variant that crashed was never measured, so resuming tries it again.
        return self.status == "finished" and (self.comparison or {}).get("verdict") != "failed"


@dataclass
class Matrix:
    """Every change goes to result.json at once, so that a crash loses no finished cell."""

    run_dir: Path
    cells: dict[str, CellRecord] = field(default_factory=dict)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    on_workers: bool = False
    taken_over: dict[str, str | None] = field(default_factory=dict)
    """The cells from an earlier run that have not been checked yet, each with its flow run."""

    def unfinished(self) -> list[CellRecord]:
        return [cell for cell in self.cells.values() if not cell.is_done]

    def update(self, name: str, **changes: Any) -> None:
        self.cells[name] = replace(self.cells[name], **changes)
        self.save()

    def save(self) -> None:
        with runs.edit_result(self.run_dir, SuiteResult) as result:
            result.cells = plain(list(self.cells.values()))

    def reopen_outdated(self) -> bool:
        """Make each finished cell of an earlier run wait again, unless it is known to be up to date."""
        check, notes = CellCheck(self.on_workers), []
        for cell in [self.cells[name] for name in self.taken_over if self.cells[name].is_done]:
            if self.taken_over.pop(cell.name) != cell.flow_run_id:
                continue
            if change := check.change_since(Path(cell.run_dir or ""), self.configs[cell.name]):
                notes.append(f"{cell.name} is run again, since {change}.")
                logger.warning("%s", notes[-1])
                cleared = dict.fromkeys(
                    ("flow_run_id", "run_id", "run_dir", "host", "report_url", "comparison")
                )
                self.update(cell.name, status="waiting", resumed=False, **cleared)
                # The worker that has its folder can check what we cannot, and then keeps its timing.
                if self.on_workers and cell.run_dir:
                    self.configs[cell.name] = self.configs[cell.name] | {
                        "earlier_run": cell.run_dir,
                        "resume": True,
                    }
        runs.update_result(self.run_dir, notes=[*runs.load_result(self.run_dir).notes, *notes])
        self.save()
        return bool(notes)

    def config(self, name: str) -> dict[str, Any]:
        """Return a cell's config, at the commit that another cell of its model has already used."""
        return pinned(self.configs[name], _commits(self.cells[name], self.cells.values()))


def _commits(cell: CellRecord, others: Iterable[CellRecord]) -> dict[str, Any] | None:
    """Return what the cell's refs stood for in those of `others` that name them too, its namesake first."""
    sources = [
        (other, other.source)
        for other in sorted(others, key=lambda other: other.name != cell.name)
        if other.source and (other.model, other.source_hash) == (cell.model, cell.source_hash)
    ]
    variants = (
        source["variants"]
        for other, source in sources
        if other.variant_ref == cell.variant_ref and cell.variant in source.get("variants", ())
    )
    return sources[0][1] | {"variants": next(variants, {})} if sources else None


def cell_result(run_dir: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a cell's run tells its suite, or a trial's run its search."""
    result = runs.load_result(run_dir, BenchmarkResult)
    return {
        **{key: getattr(result, key) for key in ("run_id", "host", "report_url", "source")},
        "run_dir": str(run_dir),
        "comparison": plain(next(iter(summary.get("comparisons") or summary.get("trials", ())), None)),
    }


def load_models(config: SuiteConfig) -> dict[str, dict[str, Any]]:
    """Load each model's config: as the earlier run stored it, or else as it is now."""
    stored = Path(config.earlier_run or "") / MODELS
    earlier = read_json(stored)["models"] if config.earlier_run and stored.is_file() else {}
    models = {}
    for reference in config.models:
        models[reference] = earlier.get(reference) or without_secrets(
            load_config(reference, check_files=False), f"models: {reference}"
        )
        if models[reference].get("benchmark"):
            raise InputError(f"models: {reference} has a sweep. Move that into the suite.")
        if models[reference]["flow"] != "benchmark":
            raise InputError(f"models: {reference} is a job of {models[reference]['flow']}, not a benchmark.")
    if config.benchmark:
        own = config_from_data({"name": config.name, **config.benchmark}, origin=_OWN, check_files=False)
        if type(own) is not BenchmarkConfig:
            raise InputError(f"{_OWN}: it must be a plain benchmark.")
        models[_OWN] = without_secrets(own, config.name)
    return models


def plan_cells(
    config: SuiteConfig, models: Mapping[str, dict[str, Any]]
) -> list[tuple[CellRecord, dict[str, Any]]]:
    """List every cell with its config, all validated, so that a slip is refused before any work."""
    axes = []
    for combination in _combinations(config, models):
        axes.append(combination)
        if len(axes) > MAX_CELLS:
            raise InputError(f"The suite has more than {MAX_CELLS:,} cells. Split it.")
    cells: dict[str, tuple[CellRecord, dict[str, Any]]] = {}
    for model, dtype, size, point, variant in axes:
        size_name = size.name if size else None
        name = "-".join(filter(None, (model["name"], dtype, size_name, point_name(point), variant["name"])))
        if name in cells:
            raise InputError(f"Two cells of the suite are both named '{name}'. Rename or remove one.")
        changes = merged(size.params if size else {}, ({"dtype": dtype} if dtype else {}) | point)
        if clash := point.keys() & variant["params"].keys():
            raise InputError(
                f"sweep: the variant '{variant['name']}' sets {min(clash)} itself, so it cannot be swept."
            )
        data = _cell_config(model | {"name": name, "variants": [variant]}, config.changes, changes)
        source = data["source"] and _digest([data["source"]["url"], data["source"]["ref"]])
        place = (name, model["name"], dtype, size_name, variant["name"])
        ref = data["variants"][0]["ref"]
        cells[name] = CellRecord(*place, _digest(data), source, ref, swept=point or None), data
    return list(cells.values())


def runnable(config: SuiteConfig, cell: dict[str, Any]) -> dict[str, Any]:
    """Return a planned cell's config, with the files that the earlier run used."""
    return as_stored(cell, Path(config.earlier_run)) if config.earlier_run else cell


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def start_matrix(
    config: SuiteConfig,
    models: Mapping[str, dict[str, Any]],
    planned: Sequence[tuple[CellRecord, dict[str, Any]]],
    run_dir: Path,
) -> Matrix:
    write_json(run_dir / MODELS, {"schema_version": 1, "models": models})
    earlier = {cell.name: cell for cell in read_cells(Path(config.earlier_run))} if config.earlier_run else {}
    keep_inputs(
        [data for _, data in planned], run_dir, Path(config.earlier_run) if config.earlier_run else None
    )
    matrix = Matrix(run_dir, on_workers=bool(config.pool))
    for cell, data in planned:
        before = earlier.get(cell.name)
        cell = replace(cell, source=_commits(cell, earlier.values()))
        if config.resume and before and before.config_hash == cell.config_hash:
            if before.is_done:
                cell = replace(before, resumed=True)
            elif before.status in ("waiting", "running"):
                # A cell that was sent to a worker may have gone on after its suite died.
                cell = replace(cell, flow_run_id=before.flow_run_id)
            matrix.taken_over |= {cell.name: cell.flow_run_id} if before.is_done or cell.flow_run_id else {}
        matrix.cells[cell.name], matrix.configs[cell.name] = cell, runnable(config, data)
    matrix.reopen_outdated()
    return matrix


def read_cells(run_dir: Path) -> list[CellRecord]:
    try:
        return [CellRecord(**cell) for cell in runs.load_result(run_dir, SuiteResult).cells]
    except TypeError:
        raise InputError(f"{run_dir / runs.RESULT}: its 'cells' are not those of a suite.") from None


def _combinations(
    config: SuiteConfig, models: Mapping[str, dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], str | None, Size | None, dict[str, Any], dict[str, Any]]]:
    points = points_of(config.sweep) or [{}]
    for reference, model in models.items():
        dtypes: list[str | None] = [*config.dtypes]
        sizes: list[Size | None] = [
            size for size in config.sizes if reference in (size.models or [reference])
        ]
        yield from product(
            [model], dtypes or [None], sizes or [None], points, plain(config.variants) or model["variants"]
        )


def _cell_config(model: dict[str, Any], changes: Mapping[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    data = copy.deepcopy(model)
    origin = f"cell {data['name']}"
    try:
        for key, value in changes.items():
            set_value(data, key, copy.deepcopy(value))
    except InputError as error:
        raise InputError(f"{origin}: changes: {str(error).removeprefix('--set ')}") from None
    data["workload"]["params"] = merged(data["workload"]["params"], params)
    checked: dict[str, Any] = plain(config_from_data(data, origin=origin, check_files=False))
    return checked
