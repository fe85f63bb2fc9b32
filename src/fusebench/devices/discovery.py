"""From `device:` in a config to a device that is really there."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from fusebench.config.device import DeviceOptions
from fusebench.devices import ascend, nvidia
from fusebench.devices.cann import INSTALL_ADVICE, Cann, find_cann
from fusebench.devices.cann_packages import CANN_PACKAGES, compiler_needs
from fusebench.devices.interpreter import package_versions, why_unusable
from fusebench.devices.readings import Card, Reading
from fusebench.errors import FusebenchError, InputError
from fusebench.worker.backends.cpu import Cpu
from fusebench.worker.backends.npu import launch_settings

logger = logging.getLogger(__name__)

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_A2_OR_LATER = re.compile(r"Ascend(910B\d|910_9|910C|95)")


class Vendor(Protocol):
    """The module for one kind of accelerator."""

    VISIBLE: str
    """The variable that hides and renumbers devices."""
    DEVICE_FILES: str
    """How the paths of the driver's device files begin."""
    ABSENT: str
    """What to say when there is no device."""

    def tool(self) -> str | None: ...
    def installed(self, env: Mapping[str, str]) -> list[Card]: ...
    def visible(self, devices: list[Card], setting: str, /) -> list[Card]: ...
    def read(self, address: tuple[str, ...], env: Mapping[str, str]) -> Reading: ...


# In the order that `auto` tries them.
VENDORS: dict[str, Vendor] = {"npu": ascend, "cuda": nvidia}


@dataclass(frozen=True)
class Device:
    name: str
    """cpu, cuda:N or npu:N, as a worker names it."""
    kind: str
    lock_id: str
    """The same for every run on this hardware, however the run numbers it."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For workers only. It was made on top of the `env` given to `resolve_device`, so it goes over that."""
    fingerprint: dict[str, str | None] = field(default_factory=dict)
    """`device_name`, `driver`, `cann`, and those of torch_npu's launch variables that are set."""
    address: tuple[str, ...] = ()
    """How the vendor's tool names it."""
    cann: Cann | None = None

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2] or 0)


def resolve_device(
    name: str,
    options: DeviceOptions,
    *,
    python: str | None = None,
    env: Mapping[str, str] = {},
    needs_torch: bool = True,
) -> Device:
    """Finds the named device, or raises InputError. `env` is what the workers add to our environment."""
    if name == "cpu":
        return _cpu(options, env, needs_torch)
    if name == "auto":
        return _first_usable(options, python, env, needs_torch)
    kind, _, index = name.partition(":")
    if kind not in VENDORS or not re.fullmatch("[0-9]{0,3}", index):
        raise InputError(f"'{name}' is not a device. Valid here: auto, cpu, cuda:N, npu:N.")
    try:
        return _accelerator(
            kind, int(index or 0), visible_devices(kind, env), options, python, env, needs_torch
        )
    except FusebenchError as error:
        raise InputError(f"device {name}: {error}") from None


def devices_after(first: Device, ranks: int, env: Mapping[str, str] = {}) -> list[Device]:
    """Returns the accelerators of the ranks after the first. Ranks on a CPU share it."""
    if first.kind == "cpu" or ranks == 1:
        return []
    cards, start = visible_devices(first.kind, env), first.index
    if start + ranks > len(cards):
        raise InputError(
            f"workload.ranks: {ranks} ranks need {first.name} to {first.kind}:{start + ranks - 1}, "
            f"but {_why_absent(first.kind, len(cards), env)}"
        )
    return [
        replace(
            first, name=f"{first.kind}:{at}", lock_id=f"{first.kind}-{card.outer_id}", address=card.address
        )
        for at, card in enumerate(cards[start + 1 : start + ranks], start + 1)
    ]


def shares_collectives(device: Device) -> bool:
    """Tells whether two groups of ranks can be alive on it. Before the Atlas A2, HCCL's ports are fixed."""
    return device.kind != "npu" or bool(_A2_OR_LATER.match(device.fingerprint.get("device_name") or ""))


def visible_devices(kind: str, env: Mapping[str, str] = {}) -> list[Card]:
    """Returns the devices of one kind, in the order that a worker numbers them."""
    vendor = VENDORS[kind]
    devices = vendor.installed(env)
    setting = {**os.environ, **env}.get(vendor.VISIBLE)
    return devices if setting is None or not devices else vendor.visible(devices, setting)


def _first_usable(
    options: DeviceOptions, python: str | None, env: Mapping[str, str], needs_torch: bool
) -> Device:
    for kind in VENDORS:
        try:
            if devices := visible_devices(kind, env):
                return _accelerator(kind, 0, devices, options, python, env, needs_torch)
        except FusebenchError as error:
            logger.warning("device auto passes over %s:0: %s", kind, error)
    return _cpu(options, env, needs_torch)


def _accelerator(
    kind: str,
    index: int,
    devices: list[Card],
    options: DeviceOptions,
    python: str | None,
    env: Mapping[str, str],
    needs_torch: bool,
) -> Device:
    if index >= len(devices):
        raise InputError(_why_absent(kind, len(devices), env))
    cann = find_cann(options, env) if kind == "npu" else None
    if kind == "npu" and cann is None:
        raise InputError(f"there is an NPU, but CANN was not found. {INSTALL_ADVICE}")
    # CUDA puts the fastest GPU first unless told otherwise, and we must lock the one that it uses.
    added = dict(cann.env) if cann else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if needs_torch and (reason := why_unusable(kind, index, python, {**env, **added})):
        raise InputError(reason)
    found = devices[index]
    fingerprint = {"device_name": found.model, "driver": found.driver, "cann": cann.version if cann else None}
    if cann:
        fingerprint |= launch_settings({**os.environ, **env, **added})
    if cann and needs_torch:
        # Only a warning, since a model whose operators are all prebuilt never starts the compiler.
        for need in compiler_needs(package_versions(CANN_PACKAGES, python, {**env, **added}), cann.version):
            logger.warning("A convolution will probably fail on %s:%d. It needs %s.", kind, index, need)
    return Device(
        f"{kind}:{index}", kind, f"{kind}-{found.outer_id}", added, fingerprint, found.address, cann
    )


def _why_absent(kind: str, count: int, env: Mapping[str, str]) -> str:
    vendor = VENDORS[kind]
    setting = {**os.environ, **env}.get(vendor.VISIBLE)
    there = f"only {kind}:0" + (f" to {kind}:{count - 1}" if count > 1 else "") if count else "no device"
    if setting is not None and (count or vendor.installed(env)):
        return f"{vendor.VISIBLE}={setting} leaves {there}. The devices that it names are numbered from 0."
    return f"this machine has {there}." if count else vendor.ABSENT


def _cpu(options: DeviceOptions, env: Mapping[str, str], needs_torch: bool) -> Device:
    # Where torch_npu is installed, torch and diffusers import it unasked, and that fails without CANN.
    added: dict[str, str] = {}
    if needs_torch:
        with suppress(InputError):
            added |= cann.env if (cann := find_cann(options, env)) else {}
        if _AUTOLOAD not in {**os.environ, **env}:
            added[_AUTOLOAD] = "0"
    return Device("cpu", "cpu", "cpu", added, {"device_name": cpu_model(), "driver": None, "cann": None})


def cpu_model() -> str | None:
    return Cpu("cpu").describe()["device_name"]
