"""From a config to its sides: weights fetched, workspaces patched, environments resolved."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusebench import secrets
from fusebench.config.benchmark import BASELINE, BenchmarkConfig
from fusebench.config.source import Source
from fusebench.config.variant import Variant
from fusebench.config.workload import complete_params, merged
from fusebench.devices.discovery import Device, resolve_device
from fusebench.errors import InputError
from fusebench.files import safe_name, write_text
from fusebench.measure.conditions import with_conditions
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.sources.assets import fetch_assets
from fusebench.sources.workspace import PatchError, Workspace, prepare_workspace

WORK = "work"


@dataclass
class Plan:
    baseline: Side
    variants: dict[str, Side] = field(default_factory=dict)
    faults: dict[str, SideFault] = field(default_factory=dict)
    """The variants that could not be prepared."""
    workspaces: dict[str, Workspace] = field(default_factory=dict)

    def source_record(self, source: Source | None) -> dict[str, Any] | None:
        commits = {name: workspace.commit for name, workspace in self.workspaces.items()}
        return {"url": source.url, "commit": commits.pop(BASELINE), "variants": commits} if source else None

    def patches_only_python(self, name: str) -> bool:
        """Then a worker's imports tell whether the patch took effect."""
        return all(path.endswith(".py") for path in self.workspaces[name].changed)


def find_device(config: BenchmarkConfig) -> Device:
    return resolve_device(
        config.device,
        config.device_options,
        python=config.python,
        env=secrets.resolve_env(config.workload.env),
        needs_torch=config.workload.kind != "command",
    )


def make_plan(config: BenchmarkConfig, device: Device, run_dir: Path) -> Plan:
    unchanged = Variant(name=BASELINE)
    clean = _workspace(config.source, unchanged, run_dir, None) if config.source else None
    plan = Plan(
        _side(config, unchanged, device, clean, run_dir), workspaces={BASELINE: clean} if clean else {}
    )
    for variant in config.variants:
        workspace = clean
        if config.source and clean:
            try:
                if variant.ref or variant.patches:
                    # The baseline's commit, since a branch can move between two fetches.
                    workspace = _workspace(config.source, variant, run_dir, variant.ref or clean.commit)
            except PatchError as error:
                plan.faults[variant.name] = SideFault(variant.name, str(error), verdict="not_applied")
                continue
            plan.workspaces[variant.name] = workspace or clean
        plan.variants[variant.name] = _side(config, variant, device, workspace, run_dir)
    return plan


def _workspace(source: Source, variant: Variant, run_dir: Path, ref: str | None) -> Workspace:
    name = safe_name(variant.name)
    workspace = prepare_workspace(source, run_dir / WORK / "source" / name, ref=ref, patches=variant.patches)
    if workspace.diff:
        write_text(run_dir / "patches" / f"{name}.diff", workspace.diff)
    return workspace


def _side(
    config: BenchmarkConfig, variant: Variant, device: Device, workspace: Workspace | None, run_dir: Path
) -> Side:
    workload = config.workload
    params = complete_params(workload.kind, merged(workload.params, variant.params))
    params, model = fetch_assets(workload.kind, params, workload.model)
    factory = variant.factory or workload.factory
    if factory and workspace and config.source:
        factory = _within(workspace, config.source, factory)
    scratch = run_dir / WORK / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    side = Side(
        name=variant.name,
        kind=workload.kind,
        scratch=scratch,
        device=device.name,
        params=params,
        settings={"factory": factory, "model": model},
        optimizations=[one.model_dump(mode="json") for one in variant.optimizations],
        env=_environment(config, variant, device),
        python=config.python or sys.executable,
        workspace=workspace.root if workspace else None,
    )
    return with_conditions(side, config.measure)


def _within(workspace: Workspace, source: Source, factory: str) -> str:
    """A factory that lies in a local source is taken from this side's copy, where the patches are."""
    file, _, function = factory.rpartition(":")
    if file.endswith(".py") and os.path.isdir(source.url):  # noqa: PTH112 (a URL may be no valid path)
        path, root = Path(file).resolve(), Path(source.url).resolve()
        if path.is_relative_to(root) and (copy := workspace.root / path.relative_to(root)).is_file():
            return f"{copy}:{function}"
    return factory


def _environment(config: BenchmarkConfig, variant: Variant, device: Device) -> dict[str, str]:
    env = secrets.resolve_env(config.workload.env | variant.env)
    if variant.env and device.kind != "cpu":
        # CANN's paths extend the side's own, and *_VISIBLE_DEVICES could move it to another card.
        own = resolve_device(
            device.name, config.device_options, python=config.python, env=env, needs_torch=False
        )
        if own.lock_id != device.lock_id:
            raise InputError(f"The env of '{variant.name}' selects another device. Both sides must use one.")
        device = own
    return env | dict(device.env)
