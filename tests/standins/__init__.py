"""Strict stand-ins for a machine with accelerators: npu-smi, nvidia-smi, CANN's set_env.sh and torch_npu.

They refuse what the real ones refuse, and replay corpus files. No tensor lives on them: see tests/hollow.
"""

import json
import os
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
TABLE = "npu_smi/atlas800-tables/ai-server_atlas-800-training-server_model-9010_version-6.0.RC1"


def program(folder, name, *arguments):
    """Puts the stand-in `name` in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-I", "-S", HERE / f"{name.replace('-', '_')}.py", *arguments]
    (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def npu_smi(folder, table, mapping="", **listings):
    """An npu-smi that prints these texts. They are files in `folder`, which a test may rewrite."""
    env = program(folder / "bin", "npu-smi", folder)
    for name, text in {"info": table, "map": mapping, **listings}.items():
        (folder / f"{name}.txt").write_text(text)
    return env


def nvidia_smi(folder, gpus):
    """`gpus`: for each, its fields by nvidia-smi's names, and `apps`, a list of the same."""
    env = program(folder / "bin", "nvidia-smi", folder / "gpus.json")
    (folder / "gpus.json").write_text(json.dumps(gpus))
    return env


def cann(home, release="9.2.0"):
    for name in ("bin", "lib64", "opp", "aarch64-linux", "python/site-packages"):
        (home / name).mkdir(parents=True)
    (home / "set_env.sh").write_text((HERE / "set_env.sh").read_text())
    (home / "aarch64-linux" / "ascend_toolkit_install.info").write_text(
        f"package_name=Ascend-cann-toolkit\ninnerversion=V100R001\nversion={release}\narch=aarch64\n"
    )
    return {"ASCEND_TOOLKIT_HOME": str(home)}


def torch_npu(folder):
    """Makes it look installed, in the release that matches torch."""
    metadata = folder / "torch_npu-0.dist-info"
    metadata.mkdir(parents=True)
    release = version("torch").partition("+")[0]
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {release}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(HERE / "site")])}


def installed(folder, **versions):
    """Makes packages look installed in these versions, ahead of any that are. None hides one."""
    for name, release in versions.items():
        metadata = folder / f"{name}-0.dist-info"
        metadata.mkdir(parents=True, exist_ok=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release or ''}\n")


def ascend_machine(folder, corpus, release="9.2.0", lacking=()):
    """The environment of a host with eight NPUs, on which CANN has not been sourced."""
    installed(folder / "site", decorator="5.1.0", absl_py="2.0.0")
    installed(folder / "site", **dict.fromkeys(lacking))
    texts = ((corpus / f"{TABLE}{ending}.txt").read_text() for ending in ("", "_mapping"))
    return {
        **npu_smi(folder, *texts),
        **cann(folder / "cann", release),
        **torch_npu(folder / "site"),
    }


def calls(folder, name=None):
    """Returns the calls that GE's stand-ins logged."""
    log = folder / "calls.jsonl"
    logged = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return [call for call in logged if name in (None, call["call"])]
