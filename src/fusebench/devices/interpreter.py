"""What the workers' interpreter has and can do, asked in a process of its own."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fusebench import processes
from fusebench.errors import InputError

_MARK = "fusebench-answer:"
_LIMIT_S = 300
# The working directory is dropped from the path: a user's torch.py or json.py there is not the package.
_PROLOGUE = "import sys; sys.path[:] = [path for path in sys.path if path]; import json\n"

_COUNT = """
kind, answer = sys.argv[1], {}
try:
    import torch
    if kind == "npu":
        import torch_npu
    answer = {"count": getattr(torch, kind).device_count(), "torch": torch.__version__}
except Exception as error:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    answer = {"error": "%s: %s" % (type(error).__name__, error.__cause__ or error), "missing": missing}
"""

_VERSIONS = """
from importlib import metadata
answer = {"python": "%d.%d.%d" % sys.version_info[:3]}
for name in sys.argv[1:]:
    try:
        answer[name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        answer[name] = None
"""

_INSTALLED = """
from importlib import metadata
answer = {"sys.path": sys.path}
for package in metadata.distributions():
    answer.setdefault(str(package.metadata["Name"]), package.version)
"""

_SIGNATURES = """
import importlib, inspect
answer = {}
def describe(name, thing, depth):
    try:
        answer[name] = str(inspect.signature(thing))
    except (TypeError, ValueError):
        answer[name] = repr(thing)[:100]
    if depth and (inspect.isclass(thing) or inspect.ismodule(thing)):
        for key in dir(thing):
            if key[0] != "_" or key == "_ExperimentalConfig":
                member = getattr(thing, key, None)
                describe(name + "." + key, member, 0 if inspect.ismodule(member) else depth - 1)
for name in sys.argv[1:]:
    try:
        module, _, inner = name.partition(":")
        thing = importlib.import_module(module)
        describe(name, getattr(thing, inner) if inner else thing, 2)
    except Exception as error:
        answer[name] = repr(error)
"""
# Each group in a process of its own, since an import may crash.
_VENDOR_NAMES = (
    ("torch_npu.npu", "torch_npu.profiler", "torch_npu.profiler.profiler:analyse", "torch_npu:npu_rms_norm"),
    ("acl", "acl:rt", "mstx", "ge.ge_global"),
)


def _ask(code: str, *arguments: str, python: str, env: Mapping[str, str]) -> dict[str, Any]:
    script = f"{_PROLOGUE}{code}\nprint('\\n{_MARK}' + json.dumps(answer), flush=True)"
    try:
        finished = processes.run([python, "-c", script, *arguments], timeout_s=_LIMIT_S, env=env)
    except processes.StartError as error:
        raise InputError(f"python: {error}") from None
    for line in finished.output.splitlines():
        if line.startswith(_MARK):
            answer: dict[str, Any] = json.loads(line.removeprefix(_MARK))
            return answer
    return {"error": f"it {finished.ending}. {finished.output.strip()[-500:]}".strip()}


def package_versions(
    names: Sequence[str], python: str | None, env: Mapping[str, str]
) -> dict[str, str | None]:
    """Returns Python's version and each package's, or None for an absent one. Nothing is imported."""
    answer = _ask(_VERSIONS, *names, python=python or sys.executable, env=env)
    if "python" not in answer:
        raise InputError(f"{python or sys.executable} is not a working Python: {answer['error']}")
    return answer


def installed_packages(python: str, env: Mapping[str, str]) -> dict[str, Any]:
    return _ask(_INSTALLED, python=python, env=env)


def vendor_signatures(python: str, env: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns the names and arguments in those of Ascend's modules that we call, as installed."""
    return [_ask(_SIGNATURES, *names, python=python, env=env) for names in _VENDOR_NAMES]


def why_unusable(kind: str, index: int, python: str | None, env: Mapping[str, str]) -> str | None:
    """Returns why torch cannot use the device there, with what to install, or None if it can."""
    python = python or sys.executable
    answer = _ask(_COUNT, kind, python=python, env=env)
    if answer.get("count", 0) > index:
        return None
    if answer.get("missing") in ("torch", "torch_npu"):
        install = "a CUDA build of torch"
        if kind == "npu":
            install = "the torch and torch_npu that match your CANN (`fusebench doctor` lists the pairs)"
        return f"{python} has no {answer['missing']}. Install {install}, or set `python` to one that has."
    if "error" in answer:
        return f"{python} cannot load torch for it: {answer['error'][:600]}\nRun `fusebench doctor`."
    fix = "Install a CUDA build of torch that the driver supports."
    if kind == "npu":
        fix = "Check that this user may open /dev/davinci* (usually through the HwHiAiUser group)."
    return f"torch {answer['torch']} in {python} sees {answer['count']} such devices. {fix}"
