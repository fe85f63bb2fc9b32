"""Holds the torch_npu stand-in to real wheels, which are read and never installed:

pip download --no-deps -d wheels torch_npu==2.9.0
FUSEBENCH_TORCH_NPU_WHEELS=wheels pytest tests/worker/backends/test_npu_signatures.py
"""

import ast
import os
import re
import zipfile
from pathlib import Path

import pytest

from tests import standins

FOLDER = os.environ.get("FUSEBENCH_TORCH_NPU_WHEELS")
SITE = standins.HERE / "site" / "torch_npu"
# For each file of the stand-in, where the real package defines the same names.
REAL = {
    "npu/__init__.py": (
        "npu/__init__.py",
        "npu/utils.py",
        "npu/memory.py",
        "npu/random.py",
        "npu/autocast_utils.py",
    ),
    "npu/mstx.py": ("npu/mstx.py",),
    "profiler/options.py": ("profiler/experimental_config.py", "profiler/scheduler.py"),
    "profiler/profiler.py": ("profiler/profiler.py",),
}
# Ours alone, or compiled in the real package.
NOT_IN_SOURCE = {"check", "note_fused_call", "ProfilerActivity.CPU", "ProfilerActivity.NPU"}


@pytest.fixture(
    params=sorted(Path(FOLDER).glob("*.whl")) if FOLDER else [None], ids=lambda path: path and path.name
)
def read(request):
    if request.param is None:
        pytest.skip("FUSEBENCH_TORCH_NPU_WHEELS names no folder of wheels")
    with zipfile.ZipFile(request.param) as wheel:
        yield lambda name: wheel.read(f"torch_npu/{name}").decode()


def public_names(source):
    """Functions and methods with their arguments, and class constants with None."""
    found = {}
    for top in ast.parse(source).body:
        in_class = isinstance(top, ast.ClassDef)
        for node in top.body if in_class else [top]:
            prefix = f"{top.name}." if in_class else ""
            if isinstance(node, ast.FunctionDef) and not re.match("_[a-z]", node.name):
                found[prefix + node.name] = node.args
            elif in_class and isinstance(node, ast.Assign):
                found[prefix + node.targets[0].id] = None
    return found


def defaults(arguments):
    """By name. A required argument is absent, and a default that is not a literal is an ellipsis."""
    pairs = [
        *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {
        one.arg: getattr(value, "value", ...) if isinstance(value, ast.Constant) else ...
        for one, value in pairs
        if value
    }


def names(arguments):
    return [one.arg for one in arguments]


@pytest.mark.parametrize("file", REAL)
def test_the_real_package_takes_every_call_that_the_stand_in_takes(read, file):
    real = {name: arguments for path in REAL[file] for name, arguments in public_names(read(path)).items()}
    ours = public_names((SITE / file).read_text())
    assert set(ours) - set(real) <= NOT_IN_SOURCE
    for name in (name for name in ours if ours[name] and name in real):
        mine, theirs = ours[name], real[name]
        assert names(mine.args) == names(theirs.args)[: len(mine.args)], name
        assert set(names(mine.kwonlyargs)) <= set(names(theirs.args + theirs.kwonlyargs)), name
        assert set(names(theirs.args)) - set(defaults(theirs)) == set(names(mine.args)) - set(
            defaults(mine)
        ), name
        for argument, value in defaults(mine).items():
            assert ... in (value, real_value := defaults(theirs)[argument]) or value == real_value, name


def test_the_real_package_exports_the_same_names_and_the_same_rms_norm(read):
    imports = (node for node in ast.parse((SITE / "profiler/__init__.py").read_text()).body if node.module)
    for alias in (alias for node in imports for alias in node.names):
        assert f'"{alias.asname or alias.name}"' in read("profiler/__init__.py")
    for name in public_names((SITE / "npu/__init__.py").read_text()):
        assert f'"{name}"' in read("npu/__init__.py"), name
    schema = "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"
    assert schema in read("_op_plugin_docs.py")
    assert (
        ast.unparse(public_names((SITE / "__init__.py").read_text())["npu_rms_norm"])
        == "self, gamma, epsilon=1e-06"
    )
