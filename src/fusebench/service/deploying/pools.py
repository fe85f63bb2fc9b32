"""The names of the work pools, and which of them a job belongs on."""

from collections.abc import Mapping
from typing import Any, get_args

from fusebench.config.jobs import JOBS
from fusebench.config.suite import DeviceKind

DEVICE_KINDS: tuple[str, ...] = get_args(DeviceKind)
LOCAL = "local"
# Apart from the devices' pools, so that a waiting suite never takes the place that its cells need.
SUITES = "suites"


def pool_name(kind: str) -> str:
    return f"fusebench-{kind}"


def pool_kind(config: Mapping[str, Any], default: str) -> str:
    """Choose a job's pool on a fleet: the kind of device that it names, or else `default`.

    One that has a `pool` only hands out work.
    """
    if default == LOCAL:
        return LOCAL
    if "pool" in JOBS[config.get("flow", "benchmark")].config.model_fields:
        return SUITES
    kind = str(config.get("device")).partition(":")[0]
    return kind if kind in DEVICE_KINDS else default
