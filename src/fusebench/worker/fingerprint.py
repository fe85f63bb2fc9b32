"""The versions of the loaded packages, and stamps that tell whether a file has changed."""

import hashlib
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .startup.fusebench_checkout import LIBRARY_FOLDERS

_PACKAGES = (
    "numpy",
    "scipy",
    "torch",
    "torch_npu",
    "diffusers",
    "transformers",
    "tensorflow",
    "triton",
    "onnxruntime",
    "openvino",
)
# Larger files, such as weights, are told by their size and time.
_MOST_HASHED_BYTES = 1 << 20
_MOST_LISTED_FILES = 10_000


def loaded_packages() -> dict[str, str | None]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {name: str(version) for name, version in versions.items() if isinstance(version, str)}


def stamp(path: Path) -> str | None:
    """Return a digest that changes with a file, with a folder's files, or with its installed packages."""
    try:
        if path.is_file() and path.stat().st_size <= _MOST_HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        if path.name in LIBRARY_FOLDERS and path.is_dir():
            parts = list(path.glob("*-info"))
        elif path.is_dir():
            parts = list(islice(_files_below(path), _MOST_LISTED_FILES))
        elif path.is_file():
            parts = [path]
        else:
            return None
        listing = [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in sorted(parts)]
    except OSError:
        return None
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in (".git", "__pycache__"))
        yield from filter(Path.exists, (Path(parent, name) for name in sorted(files)))
