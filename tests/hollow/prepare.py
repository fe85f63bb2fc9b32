"""Installs torch_npu apart and builds the hollow CANN, if they are not there yet. Prints CANN's folder."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOME = Path(os.environ.get("HOLLOW_HOME", HERE.parents[1] / "build" / "hollow")).resolve()
# It must be the release of torch that the Makefile installs.
TORCH_NPU = "2.13.0"
CANN_VERSION = "9.1.0"
# torch_npu links or opens these. One library serves as all of them.
LIBRARIES = ("hccl", "opapi", "graph", "ge_runner", "acl_op_compiler", "acl_tdt_channel")
LIBRARIES += ("msprofiler", "ascend_hal")
# The function names that torch_npu links or looks up.
FUNCTION = re.compile(rb"(?<!\w)(?:acl[a-zA-Z]|Hccl|Msprof|rt[A-Z])\w+(?=\0)")
SET_ENV = """\
export ASCEND_HOME_PATH={cann} ASCEND_TOOLKIT_HOME={cann} ASCEND_OPP_PATH={cann}/opp
export LD_LIBRARY_PATH={cann}/lib64${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}
export PYTHONPATH={packages}${{PYTHONPATH:+:$PYTHONPATH}}
export PATH={cann}/tools/profiler/bin:$PATH
"""


def install_torch_npu(folder):
    # A folder of its own, since torch loads an installed torch_npu in every process.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
    packages = [f"torch_npu=={TORCH_NPU}", "decorator"]
    subprocess.run([*pip, "--target", folder, *packages], check=True, stdout=sys.stderr)


def stub(name):
    """Returns the C source of a function that does nothing. A function of that name in cann/ replaces it."""
    if name.startswith("aclnn") and not name.endswith("GetWorkspaceSize"):
        body = f'launch("{name}")'
    elif name.startswith("Hccl"):
        body = "5"  # HCCL_E_NOT_SUPPORT
    else:
        # A handle must not be null.
        body = "8" if re.match("acl(op|prof)?Create", name) else "0"
    return f"__attribute__((weak)) long {name}() {{ return {body}; }}"


def build_cann(cann, packages):
    for name in ("lib64", "opp", "runtime", "compiler", "tools/profiler/bin"):
        (cann / name).mkdir(parents=True)
    binary = (packages / "torch_npu/lib/libtorch_npu.so").read_bytes()
    names = {name.decode() for name in FUNCTION.findall(binary)}
    kernels = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    names |= kernels | {f"{name}GetWorkspaceSize" for name in kernels}
    names |= {"aclCreateFloatArray", "aclDestroyFloatArray"}
    (cann / "stubs.c").write_text("\n".join(["int launch(const char *);", *map(stub, sorted(names))]))
    sources = [*sorted(HERE.glob("cann/*.c")), cann / "stubs.c"]
    compiler = ["cc", "-shared", "-fPIC", f'-DCANN_VERSION="{CANN_VERSION}"']
    subprocess.run([*compiler, "-o", cann / "lib64/libascendcl.so", *sources], check=True)
    for name in LIBRARIES:
        (cann / f"lib64/lib{name}.so").symlink_to("libascendcl.so")
    shutil.copy(HERE / "cann/msprof", cann / "tools/profiler/bin")
    # torch_npu will not run msprof unless this file exists.
    script = cann / "tools/profiler/profiler_tool/analysis/msprof/msprof.py"
    script.parent.mkdir(parents=True)
    script.touch()
    (cann / "ascend_toolkit_install.info").write_text(f"version={CANN_VERSION}\n")
    paths = {"cann": shlex.quote(str(cann)), "packages": shlex.quote(str(packages))}
    (cann / "set_env.sh").write_text(SET_ENV.format(**paths))


def make_once(folder, make, *arguments):
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        make(folder, *arguments)
        (folder / "complete").touch()
    return folder


def main():
    HOME.mkdir(parents=True, exist_ok=True)
    sources = [Path(__file__), *sorted(HERE.glob("cann/*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        packages = HOME / f"torch_npu-{TORCH_NPU}-{sys.implementation.cache_tag}"
        make_once(packages, install_torch_npu)
        print(make_once(HOME / f"cann-{digest}-{sys.implementation.cache_tag}", build_cann, packages))


if __name__ == "__main__":
    main()
