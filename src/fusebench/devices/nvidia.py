"""NVIDIA GPUs as the host sees them, through `nvidia-smi`, the driver's front end to NVML."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from fusebench import processes
from fusebench.devices.npu_smi import number
from fusebench.devices.readings import Card, DeviceProcess, Reading
from fusebench.errors import FusebenchError, InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"
DEVICE_FILES = "/dev/nvidia"
ABSENT = (
    "no NVIDIA GPU was found: nvidia-smi is missing or lists none. Install the NVIDIA driver and a CUDA "
    "build of torch. In a container, pass the GPUs in (docker run --gpus all)."
)

_GPU_FIELDS = "uuid,driver_version,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,name"
_PROCESS_FIELDS = "pid,process_name"
_LIMIT_S = 30


def tool() -> str | None:
    return shutil.which("nvidia-smi")


def _ask(query: str, fields: str, *arguments: str, env: Mapping[str, str]) -> list[list[str]]:
    options = [f"--query-{query}={fields}", "--format=csv,noheader,nounits", *arguments]
    finished = processes.run([tool() or "nvidia-smi", *options], timeout_s=_LIMIT_S, env=env)
    # Names are not quoted, so they are asked for last.
    commas = fields.count(",")
    rows = (line.split(",", commas) for line in finished.checked_output("nvidia-smi").splitlines())
    return [[cell.strip() for cell in row] for row in rows if len(row) > commas]


def _gpus(*arguments: str, env: Mapping[str, str]) -> list[Card]:
    found = []
    for uuid, driver, *cells, name in _ask("gpu", _GPU_FIELDS, *arguments, env=env):
        busy, used, total, temperature, power = map(number, cells)
        found.append(Card(uuid, (uuid,), name, driver, Reading(busy, used, total, temperature, power)))
    return found


def installed(env: Mapping[str, str]) -> list[Card]:
    """Returns every GPU, in the order of the PCI bus."""
    return _gpus(env=env) if tool() else []


def visible(gpus: list[Card], setting: str) -> list[Card]:
    """Returns the GPUs that the setting leaves.

    The runtime stops at a position or UUID that it does not know.
    """
    chosen = []
    for word in map(str.strip, setting.split(",")):
        if word.startswith("MIG-"):
            raise InputError(
                f"{VISIBLE}={setting}: a MIG slice cannot be locked or watched. Name a whole GPU."
            )
        named = [gpu for gpu in gpus if word.startswith("GPU-") and gpu.outer_id.startswith(word)]
        named = gpus[int(word) :][:1] if word.isdecimal() else named
        if len(named) != 1:
            break
        chosen += named
    return chosen


def read(address: tuple[str, ...], env: Mapping[str, str]) -> Reading:
    gpus = _gpus("-i", *address, env=env)
    if not gpus:
        raise FusebenchError(f"nvidia-smi says nothing about {address[0]}.")
    rows = _ask("compute-apps", _PROCESS_FIELDS, "-i", *address, env=env)
    users = [DeviceProcess(int(pid), name) for pid, name in rows if pid.isdecimal()]
    return replace(gpus[0].reading, processes=tuple(users))
