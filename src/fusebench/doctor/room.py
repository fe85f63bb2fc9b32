"""Whether the disk and the memory here can hold what a preset downloads and loads."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusebench import runs
from fusebench.config.base import HUB_PREFIX
from fusebench.sources.cache import entry_folder


class _Weights(NamedTuple):
    disk_gb: float
    loaded_gb: float
    """In the type that the preset runs them in."""
    card_gb: float = 0
    """The smallest card that Ascend's tutorial names for the model."""


# What the presets load, by repository. The sizes are those of the published files.
_WEIGHTS = {
    "Efficient-Large-Model/SANA-Video_2B_480p": _Weights(8.3, 4.2, card_gb=32),
    "Efficient-Large-Model/gemma-2-2b-it": _Weights(5.2, 5.3),
    "google/flan-t5-small": _Weights(0.3, 0.3),
    "google/ddpm-cifar10-32": _Weights(0.2, 0.2),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _Weights(0.3, 0.6),
    "distilbert/distilgpt2": _Weights(0.4, 1.4),
}
# For the run's folder, and for the framework and the activations of a small model.
_LEAST_GB = 1.0


def free_gb(folder: Path) -> float:
    existing = next(path for path in [folder, *folder.parents] if path.exists())
    return shutil.disk_usage(existing).free / 1e9


def missing_resources(settings: Mapping[str, Any], device: Mapping[str, Any] | None) -> Iterator[str]:
    """Says what disk or memory a job's config lacks. `device` is the survey's entry for its device."""
    weights = {name: _WEIGHTS[name] for name in _repositories(settings) if name in _WEIGHTS}
    download_gb = sum(max(0, need.disk_gb - _fetched_gb(name)) for name, need in weights.items())
    dumps_gb = settings.get("capture", {}).get("min_free_gb", 0) if settings.get("engine") == "ge" else 0
    cache, folder = runs.home() / "cache", runs.home() / "runs"
    for place, needed_gb in ((cache, download_gb + _LEAST_GB), (folder, max(dumps_gb, _LEAST_GB))):
        if (there_gb := free_gb(place)) < needed_gb:
            yield f"{needed_gb:.1f} GB of disk in {place}, which has {there_gb:.1f} (move FUSEBENCH_HOME)"
            break
    if not device or not device["memory_total_mb"]:
        return
    total_gb, used_gb = (2**20 * (device[key] or 0) / 1e9 for key in ("memory_total_mb", "memory_used_mb"))
    card_gb = max((need.card_gb for need in weights.values()), default=0)
    needed_gb = sum(need.loaded_gb for need in weights.values()) + _LEAST_GB
    if total_gb < card_gb:
        yield f"a device with {card_gb:g} GB of memory, and {device['name']} has {total_gb:.0f}"
    elif total_gb - used_gb < needed_gb:
        yield f"{needed_gb:.1f} GB of free memory on {device['name']}, which has {total_gb - used_gb:.1f}"


def _repositories(settings: Mapping[str, Any]) -> list[str]:
    workload = settings.get("workload", {})
    addresses = [workload.get("model"), *workload.get("params", {}).values()]
    return ["/".join(str(address).removeprefix(HUB_PREFIX).split("/")[:2]) for address in addresses]


def _fetched_gb(repository: str) -> float:
    # Not at the top: the library reads its settings once, and a download must first turn its telemetry off.
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = entry_folder("hub", repository), Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    return max(sum(path.lstat().st_size for path in folder.rglob("*")) for folder in folders) / 1e9
