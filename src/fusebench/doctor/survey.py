"""What this machine has, and which presets it can run: the findings of `fusebench doctor`."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from fusebench import __version__, runs
from fusebench.config.base import JobConfig
from fusebench.config.kind import kinds
from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.devices.cann import INSTALL_ADVICE, Cann, find_cann
from fusebench.devices.cann_packages import CANN_PACKAGES, compiler_needs, has_numpy_2
from fusebench.devices.discovery import VENDORS, cpu_model, visible_devices
from fusebench.devices.host import memory_mb
from fusebench.devices.interpreter import package_versions, why_unusable
from fusebench.devices.readings import Reading
from fusebench.doctor.pairing import check_pairing
from fusebench.doctor.room import free_gb, missing_resources
from fusebench.errors import FusebenchError, InputError
from fusebench.worker.optimizations.traits import catalogue

SCHEMA_VERSION = 1

_CANN_TOOLS = ("msprof", "atc")
# For each kind of workload, the extra that installs its packages.
_PACKAGES = {
    **{name: (f"[{kind.extra}]" if kind.extra else "", kind.packages) for name, kind in kinds().items()},
    "autofuse": ("[tf]", ("tensorflow",)),
}
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64")


@dataclass(frozen=True)
class _Machine:
    counts: dict[str, int]
    unusable: dict[str, str]
    """Why torch cannot use a kind of device that is there."""
    packages: dict[str, str | None]
    tools: dict[str, str | None]
    devices: dict[str, dict[str, Any]]
    compiler_needs: list[str]
    """What CANN's operator compiler lacks."""


def survey(python: str | None = None) -> dict[str, Any]:
    """Describes this machine for the interpreter `python`. It loads torch only if there is an accelerator."""
    problems = []
    try:
        cann = find_cann()
    except FusebenchError as error:
        cann = None
        problems.append(str(error))
    env = cann.env if cann else {}
    devices, counts, unusable = [_cpu()], {"cpu": 1}, {}
    packages = _packages(python, cann)
    pairing = check_pairing(packages["torch"], packages["torch_npu"], cann.version if cann else None)
    for kind in VENDORS:
        try:
            found = visible_devices(kind)
        except FusebenchError as error:
            found = []
            problems.append(str(error))
        counts[kind] = len(found)
        if found and kind == "npu" and not cann:
            unusable[kind] = f"CANN was not found. {INSTALL_ADVICE}"
        elif found and kind == "npu" and pairing.status == "mismatched":
            unusable[kind] = pairing.message
        elif found and (reason := why_unusable(kind, 0, python, env)):
            unusable[kind] = reason
        devices += [
            _device(f"{kind}:{at}", card.model, card.driver, card.reading, usable=kind not in unusable)
            for at, card in enumerate(found)
        ]
    problems += [f"{kind}:0 cannot be used: {reason}" for kind, reason in unusable.items()]
    needs = compiler_needs(packages, cann.version) if cann else []
    problems += [f"CANN's compiler, which a convolution starts, needs {need}." for need in needs]
    machine = _Machine(
        counts, unusable, packages, _tools(cann), {device["name"]: device for device in devices}, needs
    )
    return {
        "schema_version": SCHEMA_VERSION,
        "fusebench_version": __version__,
        "platform": platform.platform(),
        "python": python or sys.executable,
        "devices": devices,
        "visible": {
            vendor.VISIBLE: os.environ[vendor.VISIBLE]
            for vendor in VENDORS.values()
            if vendor.VISIBLE in os.environ
        },
        "cann": cann and {"version": cann.version, "home": cann.home, "set_env": cann.set_env},
        "tools": machine.tools,
        "packages": packages,
        "pairing": asdict(pairing) if counts["npu"] or cann or packages["torch_npu"] else None,
        "presets": [_preset(name, machine) for name in sorted(presets())],
        "disk": {"path": runs.home(), "free_gb": round(free_gb(runs.home()), 1)},
        "problems": problems,
        "warnings": list(_warnings(machine, cann)) if cann else [],
    }


def _warnings(machine: _Machine, cann: Cann) -> Iterator[str]:
    if has_numpy_2(machine.packages) and not any("NumPy" in need for need in machine.compiler_needs):
        yield (
            f"NumPy is {machine.packages['numpy']}. Ascend's guide installs NumPy 2 only on Python 3.13 and "
            "later. If the self-test's convolution fails: pip install 'numpy<2'"
        )
    if not cann.tool("python3"):
        yield "msprof exports profiles with the python3 on PATH, and there is none."


def _device(
    name: str, model: str | None, driver: str | None, reading: Reading, usable: bool
) -> dict[str, Any]:
    state = asdict(reading) | {"processes": None if reading.processes is None else len(reading.processes)}
    return {"name": name, "model": model, "driver": driver, "usable": usable, **state}


def _cpu() -> dict[str, Any]:
    reading = Reading(None, *memory_mb())
    return _device("cpu", f"{cpu_model()}, {os.cpu_count()} cores", None, reading, usable=True)


def _packages(python: str | None, cann: Cann | None) -> dict[str, str | None]:
    needed = (name for _, names in _PACKAGES.values() for name in names)
    names = list(
        dict.fromkeys(
            ["torch", "torch_npu", "numpy", *needed, *(CANN_PACKAGES if cann else ()), *_TENSORFLOWS]
        )
    )
    versions = package_versions(names, python, cann.env if cann else {})
    builds = [versions.pop(name) for name in _TENSORFLOWS]
    return versions | {"tensorflow": next(filter(None, builds), None)}


def _tools(cann: Cann | None) -> dict[str, str | None]:
    found = {
        "npu-smi": VENDORS["npu"].tool(),
        **{name: cann.tool(name) if cann else shutil.which(name) for name in _CANN_TOOLS},
        "nvidia-smi": VENDORS["cuda"].tool(),
        "git": shutil.which("git"),
        "cc": shutil.which((shlex.split(os.environ.get("CC", "")) or ["cc"])[0]),
    }
    return {name: str(path) if path else None for name, path in found.items()}


def _preset(name: str, machine: _Machine) -> dict[str, Any]:
    device, lacks = _requirements(load_config(name, check_files=False), machine)
    try:
        load_config(name)
    except InputError as error:
        keys = re.findall(r"^.*?, line \d+: ([\w.]+): ", str(error), re.MULTILINE)
        lacks.append(f"your own {' and '.join(keys)} (--set {keys[0]}=...)" if keys else str(error))
    return {"name": name, "can_run": not lacks, "device": device, "needs": list(dict.fromkeys(lacks))}


def _requirements(config: JobConfig, machine: _Machine) -> tuple[str | None, list[str]]:
    """Returns the device that a job would take, and what it lacks here."""
    settings = config.model_dump(mode="json")
    if "models" in settings:
        parts = [
            _requirements(load_config(model, check_files=False), machine) for model in settings["models"]
        ]
        return parts[0][0], [lack for _, lacks in parts for lack in lacks]
    kind = settings.get("workload", {}).get("kind", settings["flow"])
    needs_cann = settings.get("engine") == "ge" or settings["flow"] == "kernel"
    device = settings.get("device")
    if device == "auto":
        kinds = ["cuda"] if settings.get("engine") == "xla" else VENDORS
        usable = [kind for kind in kinds if machine.counts[kind] and kind not in machine.unusable]
        device = "npu:0" if needs_cann else f"{usable[0]}:0" if usable else "cpu"

    lacks = []
    device_kind, _, index = (device or "cpu").partition(":")
    ranks = settings.get("workload", {}).get("ranks") or 1
    if int(index or 0) >= machine.counts[device_kind]:
        lacks.append({"npu": "an Ascend NPU", "cuda": "an NVIDIA GPU"}[device_kind])
    elif device_kind != "cpu" and int(index or 0) + ranks > machine.counts[device_kind]:
        lacks.append(f"{ranks} accelerators (or --set device=cpu)")
    elif device_kind in machine.unusable and not needs_cann:
        lacks.append(f"a torch that can use {device}")
    if device_kind == "npu":
        lacks += machine.compiler_needs
    lacks += missing_resources(settings, machine.devices.get(device or ""))
    under_msprof = needs_cann or (kind == "profile" and device_kind == "npu")
    if under_msprof and not machine.tools["msprof"]:
        lacks.append("CANN's msprof")
    extra, names = _PACKAGES.get(kind, ("", ()))
    if absent := [name for name in names if not machine.packages[name]]:
        lacks.append(f"{', '.join(absent)} (pip install '.{extra}' in fusebench's source folder)")
    if settings.get("source") and not machine.tools["git"]:
        lacks.append("git")
    changes = [
        entry["name"]
        for variant in settings.get("variants", ())
        for entry in variant.get("optimizations", ())
    ]
    if (
        device == "cpu"
        and any(catalogue()[change].get("needs_cc") for change in changes)
        and not machine.tools["cc"]
    ):
        lacks.append("a C compiler")
    return device, lacks
