"""The configs that ship with fusebench, and finding a config by its name."""

from importlib import resources
from pathlib import Path
from typing import Any

from fusebench import configs
from fusebench.errors import InputError, suggest


def presets_folder() -> Path:
    return Path(str(resources.files(configs)))


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(presets_folder().glob("*.yaml"))}


def with_folder_replaced(value: Any, old: str, new: str) -> Any:
    """Copy plain data, with `new` in place of the folder `old` in every path."""
    if isinstance(value, dict):
        return {key: with_folder_replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [with_folder_replaced(item, old, new) for item in value]
    if not isinstance(value, str):
        return value
    return new if value == old else value.replace(f"{old}/", f"{new}/")


def find_config(config: str | Path) -> Path:
    path = Path(config).expanduser()
    if path.is_file():
        return path.absolute()
    known = presets()
    if str(config) in known:
        return known[str(config)]
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise InputError(f"'{config}' is neither a file nor a preset. {suggest(str(config), [*known, *nearby])}")
