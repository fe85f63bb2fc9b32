"""The environment that switches Ascend's automatic fusion, added to what the user has set."""

import os
from collections.abc import Mapping

FLAGS = "AUTOFUSE_FLAGS"
DFX_FLAGS = "AUTOFUSE_DFX_FLAGS"


def with_flag(env: Mapping[str, str], variable: str, key: str, value: str) -> dict[str, str]:
    """Return `env` with one `--key=value` item set in a variable. The user's other items stay, in order."""
    items = (item.strip() for item in {**os.environ, **env}.get(variable, "").split(";"))
    kept = [item for item in items if item and item.partition("=")[0].strip() != key]
    return {**env, variable: ";".join([*kept, f"{key}={value}"])}


def fusion_environment(env: Mapping[str, str], device_index: int, *, fused: bool) -> dict[str, str]:
    switched = with_flag(env, FLAGS, "--enable_autofuse", str(fused).lower())
    return switched | {"ASCEND_DEVICE_ID": str(device_index)}
