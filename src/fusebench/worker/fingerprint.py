"""What code a worker has really loaded."""

import hashlib
import sys
from pathlib import Path

_PACKAGES = ("numpy", "scipy", "torch", "torch_npu", "diffusers", "transformers", "tensorflow", "triton")


def loaded_packages() -> dict[str, str | None]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {name: str(version) for name, version in versions.items() if isinstance(version, str)}


def imported_sources(workspace: Path) -> dict[str, str]:
    """The SHA-256 of each file that was imported from the workspace, by its path there."""
    root = workspace.resolve()
    digests = {}
    for module in list(sys.modules.values()):
        # Through __dict__, since lazy modules import things when asked for an attribute.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and (path := Path(file).resolve()).is_relative_to(root) and path.is_file():
            digests[path.relative_to(root).as_posix()] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digests
