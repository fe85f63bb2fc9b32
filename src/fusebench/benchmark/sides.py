"""From a variant to its side: weights fetched, a workspace patched, the environment resolved."""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path

from fusebench import runs, secrets
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.faults import faults_of
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.source import Source
from fusebench.config.tune import TuneConfig
from fusebench.config.variant import Variant
from fusebench.config.workload import merged
from fusebench.devices.discovery import Device, resolve_device
from fusebench.errors import InputError
from fusebench.files import safe_name, write_text
from fusebench.measure.conditions import with_conditions
from fusebench.measure.launcher import launcher_of
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.result import BenchmarkResult
from fusebench.sources.assets import fetch_assets
from fusebench.sources.checkout import is_uncommitted, working_tree_of
from fusebench.sources.layout import arrange
from fusebench.sources.patches import PatchError
from fusebench.sources.workspace import Workspace, prepare_workspace
from fusebench.worker.provenance import texts_in


@faults_of("prepare")
def prepare(bench: Bench, variant: Variant, baseline: Side | None = None) -> Side:
    """Make the side that runs a variant. Without `baseline`, it is the baseline itself."""
    config, workload = bench.config, bench.config.workload
    if baseline:
        _refuse_settings_in_force(variant, baseline)
    scratch = bench.work / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    side = Side(
        name=variant.name,
        kind=workload.kind,
        scratch=scratch,
        device=bench.device.name,
        ranks=workload.ranks,
        optimizations=[entry.model_dump(mode="json") for entry in variant.optimizations],
        env=_environment(config, variant, bench.device),
        python=config.python or sys.executable,
        watched=True,
        variant=variant,
    )
    factory = variant.factory or workload.factory
    if config.source:
        side = _in_workspace(bench, config.source, side, baseline)
        _record_commit(bench, config.source, side, baseline)
        if factory and side.workspace:
            factory = in_checkout(side.workspace, config.source, factory)
    params = workload.definition.complete(merged(workload.params, variant.params))
    params, model = fetch_assets(workload.kind, params, workload.model, config.python)
    settings = {
        "factory": factory,
        "model": model,
        **({"in_tuning": True} if isinstance(config, TuneConfig) else {}),
    }
    side = replace(side, params=params, settings=settings)
    return with_conditions(side, config.measure)


def on_common_rows(reference: Side, side: Side) -> tuple[Side, Side] | None:
    """If the batches differ, return both sides, each filling its batch with the same few inputs."""
    before, after = (own.definition.batch(own.params) for own in (reference, side))
    if not (before and after) or before == after:
        return None
    rows = {"rows": math.gcd(before, after)}
    name = f"{reference.name} for {side.name}"
    return (
        replace(reference, name=name, settings={**reference.settings, **rows}),
        replace(side, settings={**side.settings, **rows}),
    )


def _in_workspace(bench: Bench, source: Source, side: Side, baseline: Side | None) -> Side:
    variant, name = side.variant, safe_name(side.name)
    if baseline and not (variant.ref or variant.patches):
        return replace(side, workspace=baseline.workspace, commit=baseline.commit, tree=baseline.tree)
    # The baseline's commit, since a branch can move between two fetches.
    ref = variant.ref or (baseline.commit if baseline else None)
    try:
        made = prepare_workspace(source, bench.work / "source" / name, ref=ref, patches=variant.patches)
    except PatchError as error:
        if not baseline:
            raise
        raise SideFault(side.name, str(error), verdict="not_applied") from None
    _arrange(bench.config, source, made)
    if made.diff:
        write_text(bench.run_dir / "patches" / f"{name}.diff", made.diff)
    return replace(side, workspace=made.root, commit=made.commit, tree=made.tree, patched=list(made.changed))


def _arrange(config: BenchmarkConfig, source: Source, workspace: Workspace) -> None:
    workload, top = config.workload, working_tree_of(source)
    functions = [entry.model_dump().get("function") for own in config.variants for entry in own.optimizations]
    factories = [workload.factory, *(variant.factory for variant in config.variants)]
    named = [Path(reference.rpartition(":")[0]) for reference in (*factories, *functions) if reference]
    settings = [
        workload.model,
        workload.params,
        workload.env,
        [[own.params, own.env] for own in config.variants],
    ]
    launcher = launcher_of(workload.definition)
    folder = launcher.config_folder(workload.params)
    texts = (text.replace("{config}", str(folder)) for text in texts_in(settings))
    named += [folder / text for text in texts if os.path.exists(folder / text)]  # noqa: PTH110 (any text)
    links = launcher.allows_links(workload.params)
    with_new_files = bool(top and any(own.ref and is_uncommitted(top, own.ref) for own in config.variants))
    arrange(source, workspace, named, links=links, with_new_files=with_new_files)


def _record_commit(bench: Bench, source: Source, side: Side, baseline: Side | None) -> None:
    known = runs.load_result(bench.run_dir, BenchmarkResult).source
    variants = known["variants"] | {side.name: side.commit} if known and baseline else {}
    record = {"url": source.url, "commit": (baseline or side).commit, "variants": variants}
    with runs.edit_result(bench.run_dir, BenchmarkResult) as result:
        result.source = record


def in_checkout(workspace: Path, source: Source, reference: str) -> str:
    """Point a reference to a function of a local source at this side's copy, where the patches are."""
    file, _, function = reference.rpartition(":")
    if file.endswith(".py") and os.path.isdir(source.url):  # noqa: PTH112 (a URL may be no valid path)
        path, root = Path(file).resolve(), Path(source.url).resolve()
        if path.is_relative_to(root) and (copy := workspace / path.relative_to(root)).is_file():
            return f"{copy}:{function}"
    return reference


def _refuse_settings_in_force(variant: Variant, baseline: Side) -> None:
    for entry in variant.optimizations:
        for name, value in entry.traits.get("environment", {}).items():
            if baseline.env.get(name, os.environ.get(name)) == value:
                reason = f"{entry.name}: the baseline has {name}={value} already"
                raise SideFault(variant.name, reason, verdict="not_applied")


def _environment(config: BenchmarkConfig, variant: Variant, device: Device) -> dict[str, str]:
    settings = (entry.traits.get("environment", {}) for entry in variant.optimizations)
    declared = {name: value for own in settings for name, value in own.items()}
    env = secrets.resolve_env(config.workload.env | declared | variant.env)
    if variant.env and device.kind != "cpu":
        # CANN's paths extend the side's own, and *_VISIBLE_DEVICES could move it to another card.
        own = resolve_device(
            device.name, config.device_options, python=config.python, env=env, needs_torch=False
        )
        if own.lock_id != device.lock_id:
            raise InputError(f"The env of '{variant.name}' selects another device. Both sides must use one.")
        device = own
    return env | dict(device.env)
