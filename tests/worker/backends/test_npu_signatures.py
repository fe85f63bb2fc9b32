"""Holds our calls of torch_npu to real wheels, which are read and never installed.

`make wheels` downloads the oldest and the newest that we support. FUSEBENCH_TORCH_NPU_WHEELS names another
folder of wheels.
"""

import ast
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import get_args

import pytest
from packaging.version import Version

from fusebench.config.device import Profiling
from fusebench.doctor.pairing import PAIRS
from tests.conftest import require

ROOT = Path(__file__).parents[3]
WHEELS = sorted(Path(os.environ.get("FUSEBENCH_TORCH_NPU_WHEELS") or ROOT / "build" / "wheels").glob("*.whl"))
# For each part of the package, the files that define its names.
REAL = {
    "npu": ("__init__", "utils", "memory", "random", "autocast_utils", "npu_config", "graphs", "mstx"),
    "profiler": ("experimental_config", "scheduler", "profiler"),
}
COMPILED = ("profiler.ProfilerActivity.CPU", "profiler.ProfilerActivity.NPU")
# Older releases lack these, and we ask before we call them.
OPTIONAL = {"npu_gelu_mul"}
# Each file of ours that uses torch_npu, and the names in it that stand for a part of the package.
USERS = {
    "src/fusebench/worker/backends/accelerator.py": {"self.api": "npu"},
    "src/fusebench/worker/backends/npu.py": {
        "api": "profiler",
        "profiler": "profiler.profile",
        "parser": "profiler.profiler",
    },
    "src/fusebench/worker/ge_replay.py": {
        "profiler": "profiler",
        "mstx": "npu.mstx",
        "recording": "profiler.profile",
    },
    "src/fusebench/worker/self_test_model.py": {},
    "src/fusebench/profiler/recording.py": {"torch.npu": "npu"},
    "configs/kernel_example.py": {},
    **{
        str(path.relative_to(ROOT)): {}
        for path in sorted((ROOT / "src/fusebench/worker/optimizations").glob("*/*.py"))
        if "import torch_npu" in path.read_text()
    },
}


@pytest.fixture(params=WHEELS or [None], ids=lambda path: path and path.name)
def read(request):
    require(request.param, "there is no wheel of torch_npu: run `make wheels`")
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


def operators(read):
    """The arguments of each compiled operator, from its schema."""
    found = {}
    schemas = read("csrc/aten/npu_native_functions_by_codegen.yaml")
    for name, listed in re.findall(r"func: (npu_\w+)\((.*)\) ->", schemas):
        untyped = re.sub(r"(^|, )[A-Za-z]\S* (?=\w)", r"\1", listed)
        with suppress(SyntaxError):
            found[name] = ast.parse(f"def f({untyped}): ...").body[0].args
    return found


def test_the_real_package_has_the_options_and_the_graph_back_end_that_we_set(read):
    for file, texts in {
        "npu/__init__.py": ('"config"', '"NPUGraph"', '"graph"'),
        "npu/npu_config.py": ('"allow_internal_format"', '"ALLOW_INTERNAL_FORMAT"', "_C._npu_getOption("),
        "csrc/aten/npu_native_functions_by_codegen.yaml": ("func: get_npu_format(Tensor self) -> int",),
        "dynamo/torchair/configs/experimental_config.py": ("self.frozen_parameter = ",),
        "dynamo/torchair/npu_fx_compiler.py": ("def get_npu_backend(*, compiler_config",),
    }.items():
        assert all(text in read(file) for text in texts), file


def test_the_real_package_patches_the_class_through_which_we_compile(read):
    assert "_TorchCompileInductorWrapper.__call__ = " in read("utils/_dynamo.py")


def test_the_wheels_that_are_downloaded_are_the_oldest_and_newest_that_we_support():
    releases = sorted((one for line in PAIRS.values() for one in line), key=Version)
    assert f"TORCH_NPU := {releases[0]} {releases[-1]}\n" in (ROOT / "Makefile").read_text()


def uses_torch_npu(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return "torch_npu" in ast.unparse(node).replace(".", " ").split()
    return isinstance(node, ast.Call) and re.match(
        r"[\w.]*(import_module|require)\('torch_npu", ast.unparse(node)
    )


def test_every_file_that_imports_torch_npu_is_checked():
    files = [path for top in ("src", "flows", "tasks", "configs") for path in (ROOT / top).rglob("*.py")]
    using = (path for path in files if any(map(uses_torch_npu, ast.walk(ast.parse(path.read_text())))))
    assert {str(path.relative_to(ROOT)) for path in using} <= set(USERS)


def real_names(read):
    """By the dotted name under which a program finds each."""
    found = {}
    for part, files in REAL.items():
        paths = (f"{part}/{file}.py" for file in files)
        for name, arguments in (item for path in paths for item in public_names(read(path)).items()):
            name = name.replace("Schedule.", "schedule.").removesuffix(".__init__")
            if f'"{name.partition(".")[0]}"' in read(f"{part}/__init__.py"):
                found[f"{part}.{name}"] = arguments
    found["profiler.profiler.analyse"] = public_names(read("profiler/profiler.py"))["analyse"]
    found |= operators(read)
    return found | dict.fromkeys(COMPILED)


def our_uses(file):
    """Each attribute of the package that the file names, with the call of it if there is one."""
    aliases = {"torch_npu.npu": "npu", "torch_npu.profiler": "profiler", **USERS[file]}
    nodes = list(ast.walk(ast.parse((ROOT / file).read_text())))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in (node for node in nodes if isinstance(node, ast.Attribute) and node not in inner):
        text = re.sub(r"^[\w.]*import_module\('([\w.]+)'\)", r"\1", ast.unparse(node))
        if text.startswith("torch_npu.npu_"):
            yield text.removeprefix("torch_npu."), calls.get(node)
        for alias, part in aliases.items():
            if text.startswith(f"{alias}."):
                yield part + text.removeprefix(alias), calls.get(node)


@pytest.mark.parametrize("file", USERS)
def test_the_real_package_takes_every_call_of_ours(read, file):
    real, uses = real_names(read), list(our_uses(file))
    # That one only sets an option, which another test finds.
    assert uses or "internal_formats" in file
    for name, call in (use for use in uses if use[0] not in OPTIONAL - real.keys()):
        assert name in real or any(known.startswith(f"{name}.") for known in real), name
        if call:
            theirs = real[name]
            positional = [one for one in names(theirs.args) if one != "self" or name[:4] == "npu_"]
            given = {*positional[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
            assert len(call.args) <= len(positional), name
            assert given <= {*positional, *names(theirs.kwonlyargs)}, name
            assert set(positional) - set(defaults(theirs)) <= given, name


def test_the_real_package_has_every_choice_that_a_config_can_make(read):
    real = real_names(read)
    for prefix, key in (("AiCMetrics", "aic_metrics"), ("ProfilerLevel", "level")):
        choices = get_args(Profiling.model_fields[key].annotation)
        assert choices and {f"profiler.{prefix}.{one}" for one in choices} <= set(real)
