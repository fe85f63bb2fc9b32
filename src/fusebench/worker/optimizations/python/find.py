"""Loading a user's function, and seeing what it changes."""

import site as installed
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import NotApplied
from ...protocol import Plan
from ...references import load_function
from ..finding.site import Proof, Site, has_forward
from ..runtime.handle import Handle
from . import Options

NEVER_RAN = "it changed modules that no step calls"
_imported_by_functions: dict[str, Path] = {}


def find(site: Site, options: Options) -> Plan:
    """`imports` tells a recipe which files to carry: the function's imports, but for the workload's."""
    workloads = sorted(_own_modules().keys() - _imported_by_functions.keys())
    folder = Path(options.function.rpartition(":")[0]).parent
    for name, file in list(_imported_by_functions.items()):
        # Two functions may each have a neighbour of one name.
        if file.parent != folder and (folder / file.name).is_file():
            del sys.modules[name], _imported_by_functions[name]
    load_function(options.function)
    _imported_by_functions.update(
        {name: file for name, file in _own_modules().items() if name not in workloads}
    )
    imports = {
        "shared": workloads,
        "path": [str(Path(entry).absolute()) for entry in sys.path if _is_own(entry)],
    }
    return {
        "steps": [{"function": options.function, "params": options.params}],
        "targets": [],
        "refused": [],
        "imports": imports,
    }


def _is_own(path: str) -> bool:
    libraries = [*installed.getsitepackages(), installed.getusersitepackages(), sysconfig.get_path("stdlib")]
    return not any(Path(path).is_relative_to(folder) for folder in libraries)


def _own_modules() -> dict[str, Path]:
    # Through __dict__, since lazy modules import things when asked for an attribute.
    tops = {
        name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items()) if "." not in name
    }
    files = {
        name: names.get("__file__") or next(iter(names.get("__path__", ())), None)
        for name, names in tops.items()
    }
    return {name: Path(file) for name, file in files.items() if isinstance(file, str) and _is_own(file)}


def check(site: Site, plan: Plan, apply: Callable[..., list[Handle]]) -> None:
    function, root = load_function(plan["steps"][0]["function"]), site.workload.module
    if root is None:
        apply(function=function)
        return
    before = {module: _state(module) for module in root.modules()}
    (handle,) = apply(function=function)
    plan["targets"] = [name for name, module in root.named_modules() if before.get(module) != _state(module)]
    if not plan["targets"]:
        plan["matched"] = handle.counts["changes"]
        if plan["matched"] < 1:
            raise NotApplied(
                f"{function.__name__}() changed no module. If its change lies elsewhere, "
                "let it return how many things it changed"
            )


def count(proof: Proof) -> int | None:
    if proof.site.workload.module is None:
        proof.step()
        return 1
    # A container is never called, and may be all that was changed.
    called = list(filter(has_forward, proof.targets))
    return proof.calls_of(called) if called else None


def _state(module: Any) -> list[object]:
    """Return all about one module, apart from its children, that a change could touch."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    simple = (bool, int, float, str, type(None))
    return [
        type(module),
        type(module).forward,
        [
            (key, repr(value) if isinstance(value, simple) else id(value))
            for key, value in vars(module).items()
        ],
        [len(module._forward_hooks), len(module._forward_pre_hooks), len(module._modules)],
        # The sum, since a write through `.data` leaves no other trace.
        [
            (t.data_ptr(), t.dtype, t.stride(), t.requires_grad, repr(t.detach().float().abs().sum().item()))
            for t in tensors
        ],
    ]
