"""Which finished cells of an earlier run a resumed suite may keep."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusebench import runs, secrets
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.validation import validate
from fusebench.devices.discovery import resolve_device
from fusebench.errors import FusebenchError
from fusebench.files import read_json, safe_name, to_json
from fusebench.measure.launcher import launcher_of
from fusebench.result import BenchmarkResult
from fusebench.sources import freshness
from fusebench.sources.workspace import prepare_workspace


@dataclass
class CellCheck:
    """It compares a cell's stored stages with this machine, and loads no model."""

    on_workers: bool
    _devices: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    def change_since(self, run_dir: Path, data: Mapping[str, Any]) -> str | None:
        """Say why the cell with the config `data` must be measured again, or return None."""
        try:
            config = validate(BenchmarkConfig, data, check_files=False)
            stored = read_json(run_dir / "stages" / f"{safe_name(config.variants[0].name)}.json")
            return next(iter(self._changes(run_dir, config, stored)), None)
        except (FusebenchError, LookupError, TypeError):
            return "what it depended on cannot be checked here"

    def _changes(self, run_dir: Path, config: BenchmarkConfig, stored: dict[str, Any]) -> list[str]:
        if self.on_workers and "${" in to_json([config.workload.env, config.variants[0].env]):
            return ["its env is taken from a worker"]
        now = secrets.mask_data(freshness.conditions_of(config, inherited=not self.on_workers))
        if not self.on_workers:
            now |= self._device_of(config)
        then = {
            name: value
            for name, value in stored["conditions"].items()
            if name in now or (freshness.is_of_environment(name) and not self.on_workers)
        }
        stamps = stored["software"] | stored["stages"]["seen"]["software"]
        if config.source and not (runs.load_result(run_dir, BenchmarkResult).source or {}).get("commit"):
            # A commit is pinned, but a plain folder is read as it is now.
            with tempfile.TemporaryDirectory(prefix="fusebench-source-") as folder:
                made = prepare_workspace(
                    config.source.model_copy(update={"build": None}), Path(folder, "copy")
                )
            then["the source"], now["the source"] = stored["conditions"]["the source"][0], made.tree
        return freshness.changes(then, now, stamps)

    def _device_of(self, config: BenchmarkConfig) -> Mapping[str, Any]:
        workload = config.workload
        key = to_json([config.device, config.device_options, config.python, workload.env, workload.kind])
        if key not in self._devices:
            env, needs_torch = secrets.resolve_env(workload.env), launcher_of(workload.definition).in_process
            device = resolve_device(
                config.device, config.device_options, python=config.python, env=env, needs_torch=needs_torch
            )
            self._devices[key] = secrets.mask_data({"the device": [device.lock_id, device.fingerprint]})
        return self._devices[key]
