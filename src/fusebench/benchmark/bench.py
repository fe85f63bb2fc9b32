"""What all the trials of one run share: the config, the run's folder and the device."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fusebench import runs, secrets
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.devices import health, lock
from fusebench.devices.discovery import Device, devices_after, resolve_device, shares_collectives
from fusebench.errors import InputError
from fusebench.files import safe_name
from fusebench.measure.launcher import launcher_of
from fusebench.measure.pool import Pool
from fusebench.result import BenchmarkResult, WorkloadInfo

logger = logging.getLogger(__name__)

WORK = "work"


@dataclass(frozen=True)
class Bench:
    config: BenchmarkConfig
    run_dir: Path
    device: Device
    pool: Pool = field(compare=False, repr=False)
    """Only ever saves a load. No result depends on what it holds."""
    others: list[Device] = field(default_factory=list)
    """The accelerators of the ranks after the first."""

    @property
    def work(self) -> Path:
        """Return the folder for files that go when the run ends."""
        return self.run_dir / WORK

    @property
    def logs(self) -> Path:
        return self.run_dir / "logs"

    def changed(self, **settings: object) -> "Bench":
        """Return the same run, with other values for these keys of its config."""
        return replace(self, config=self.config.model_copy(update=settings))

    def log_of(self, side: str) -> Path:
        return self.logs / f"{safe_name(side)}.log"

    def tell(self, side: str, share: float, message: str) -> None:
        """Log progress. `share` is how much of this side's trial is done."""
        names = [variant.name for variant in self.config.variants]
        done = 0.1 + 0.85 * (names.index(side) + share) / len(names) if side in names else None
        logger.info("%s: %s", side, message, extra={"progress": done})


def open_bench(config: BenchmarkConfig, run_dir: Path) -> Bench:
    workload = config.workload
    params = workload.definition.complete(workload.params)
    in_process = launcher_of(workload.definition).in_process
    info = WorkloadInfo(kind=workload.kind, model=workload.model, ranks=workload.ranks, params=params)
    with runs.edit_result(run_dir, BenchmarkResult) as result:
        result.workload, result.min_effect_pct = info, config.measure.min_effect_pct
        result.comparisons, result.source = [], None
    device = resolve_device(
        config.device,
        config.device_options,
        python=config.python,
        env=secrets.resolve_env(workload.env),
        needs_torch=in_process,
    )
    others = devices_after(device, workload.ranks or 1, secrets.resolve_env(workload.env))
    if others and in_process and not shares_collectives(device):
        config = _with_one_side_alive(config)
    runs.update_result(run_dir, device=device.name, fingerprint=device.fingerprint)
    logger.info("Device: %s (%s)", device.name, device.fingerprint.get("device_name"))
    pool = Pool(run_dir / "logs", config.limits, config.measure.reuse_processes)
    return Bench(config, run_dir, device, pool, others)


def _with_one_side_alive(config: BenchmarkConfig) -> BenchmarkConfig:
    layout = config.measure.layout
    if layout == "separate":
        raise InputError("measure.layout: this NPU holds only one HCCL group at a time. Use in_turn.")
    changes = {"layout": "in_turn" if layout == "auto" else layout, "reuse_processes": False}
    return config.model_copy(update={"measure": config.measure.model_copy(update=changes)})


@contextmanager
def working_files(bench: Bench) -> Iterator[None]:
    try:
        yield
    finally:
        bench.pool.clear()
        shutil.rmtree(bench.work, ignore_errors=True)


@contextmanager
def device_held(bench: Bench) -> Iterator[None]:
    options, watch = bench.config.device_options, None
    with lock.hold_all([bench.device, *bench.others], options.wait_s, bench.run_dir.name):
        try:
            with health.watch(bench.device, options) as watch:
                yield
        finally:
            bench.pool.clear()
            _store_health(bench, watch.summary() if watch else None)


def _store_health(bench: Bench, summary: dict[str, Any] | None) -> None:
    # A device that was shared or hot bears on every verdict.
    doubts = summary["warnings"] if summary else []
    comparisons = [
        comparison.model_copy(update={"warnings": [*comparison.warnings, *doubts]})
        for comparison in runs.load_result(bench.run_dir).comparisons
    ]
    runs.update_result(bench.run_dir, health=summary, comparisons=comparisons)
