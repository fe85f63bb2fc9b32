"""Ascend NPUs as the host sees them, through `npu-smi` or, without it, the driver's device files."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fusebench import processes
from fusebench.devices import npu_smi
from fusebench.devices.cann import version_in
from fusebench.devices.readings import Card, Reading
from fusebench.errors import FusebenchError, InputError

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
DEVICE_FILES = "/dev/davinci"
ABSENT = (
    "no Ascend NPU was found: npu-smi lists none, and there is no /dev/davinci0. Install the Ascend driver "
    "and firmware, the CANN toolkit and torch_npu. In a container, pass in the /dev/davinci* devices and "
    "mount npu-smi and /usr/local/Ascend/driver."
)

DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")
_TOOL_FOLDERS = ("/usr/local/sbin", "/usr/local/bin")
_LIMIT_S = 30


def tool() -> str | None:
    return shutil.which("npu-smi", path=os.pathsep.join([*os.get_exec_path(), *_TOOL_FOLDERS]))


def _ask(*arguments: str, env: Mapping[str, str]) -> str:
    command = [tool() or "npu-smi", "info", *arguments]
    return processes.run(command, timeout_s=_LIMIT_S, env=env).checked_output(f"`{' '.join(command)}`")


def installed(env: Mapping[str, str]) -> list[Card]:
    """Returns every NPU, in the runtime's order.

    Raises FusebenchError if npu-smi fails and nothing else tells.
    """
    try:
        listed = _listed(env) if tool() else []
    except FusebenchError:
        if not _from_device_files():
            raise
        listed = []
    return listed or _from_device_files()


def _listed(env: Mapping[str, str]) -> list[Card]:
    info = npu_smi.parse_info(_ask(env=env))
    table = {(chip.card, chip.chip): chip for chip in info.chips}
    try:
        mapped = npu_smi.parse_map(_ask("-m", env=env))
    except FusebenchError:
        mapped = []
    mapped = mapped or [
        npu_smi.MappedChip(chip.card, chip.chip, at, chip.device_id, chip.name)
        for at, chip in enumerate(info.chips)
    ]
    one_chip_a_card = all(chip.chip == 0 for chip in mapped)
    found, models = [], {}
    for chip in mapped:
        row = table.get((chip.card, chip.chip))
        # A container renumbers logical ids from 0, so they are the last resort.
        ids = (chip.physical_id, row and row.device_id, chip.card if one_chip_a_card else chip.logical_id)
        name = "Ascend" + (row.name if row else chip.name).removeprefix("Ascend").strip()
        if name not in models:
            models[name] = _full_name(name, chip, env)
        found.append(
            Card(
                outer_id=str(next(number for number in ids if number is not None)),
                address=(str(chip.card), str(chip.chip)),
                model=models[name],
                driver=info.version or version_in(DRIVER_INFO),
                reading=row.reading if row else Reading(),
            )
        )
    return found


def _full_name(name: str, chip: npu_smi.MappedChip, env: Mapping[str, str]) -> str:
    """Returns the runtime's name for the chip. For an A3 or a 950 the table gives only the family."""
    if not re.fullmatch(r"Ascend(910|910C\d*|950\w*)", name):
        return name
    # A 950 knows no -c, and an A3 names its chip only with it.
    which = () if "950" in name else ("-c", str(chip.chip))
    with suppress(FusebenchError):
        return npu_smi.board_name(_ask("-t", "board", "-i", str(chip.card), *which, env=env)) or name
    return name


def _from_device_files() -> list[Card]:
    prefix = Path(DEVICE_FILES)
    endings = (path.name.removeprefix(prefix.name) for path in prefix.parent.glob(f"{prefix.name}[0-9]*"))
    numbers = sorted(int(ending) for ending in endings if ending.isdecimal())
    return [Card(str(number), (), driver=version_in(DRIVER_INFO)) for number in numbers]


def visible(npus: list[Card], setting: str) -> list[Card]:
    """Returns the NPUs that the setting leaves.

    The runtime stops at an unknown id, and wants them ascending.
    """
    chosen: list[int] = []
    for word in setting.split(","):
        if not word.isdecimal() or int(word) >= len(npus):
            break
        chosen.append(int(word))
    if chosen != sorted(set(chosen)):
        raise InputError(f"{VISIBLE}={setting}: CANN takes each id once, in ascending order.")
    return [npus[at] for at in chosen]


def read(address: tuple[str, ...], env: Mapping[str, str]) -> Reading:
    if not address:
        raise FusebenchError("npu-smi is missing or does not answer.")
    card, chip = map(int, address)
    for row in npu_smi.parse_info(_ask(env=env)).chips:
        if (row.card, row.chip) == (card, chip):
            return row.reading
    # The table's layout changes with the driver. The listings have kept theirs.
    values: dict[str, str] = {}
    for kind in ("common", "usages"):
        values |= npu_smi.parse_listing(_ask("-t", kind, "-i", str(card), env=env)).get(chip, {})
    if not values:
        raise FusebenchError(f"npu-smi says nothing about card {card}, chip {chip}.")
    return npu_smi.listed_reading(values)
