import json
import os
import subprocess
import sys

from fusebench.measure.conditions import _STEADY_ALLOCATOR

FAULTS_BY_STEP = """
import json, pathlib, resource, sys, torch
from fusebench.worker.backends.cpu import Cpu

x, faults = torch.randn(2048, 256), []

def step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    y = x
    for _ in range(8):
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

step()
options = {"warmup_steps": 2, "steps": 3, "shapes": True, "memory": False, "stacks": False}
Cpu("cpu").profile(step, pathlib.Path(sys.argv[1]), options)
print(json.dumps(faults))
"""
PAGES_IN_A_TENSOR = 512


def test_recorded_steps_are_not_charged_for_a_growing_heap(tmp_path):
    env = os.environ | {"GLIBC_TUNABLES": _STEADY_ALLOCATOR, "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", FAULTS_BY_STEP, tmp_path], env=env)
    assert sum(json.loads(printed)[-3:]) < PAGES_IN_A_TENSOR
