"""Builds a workload of any kind, and holds what several kinds' builders share."""

from importlib import import_module

from ..import_hooks import when_imported
from .base import Request, Workload


def build_workload(kind: str, request: Request) -> Workload:
    if not request.device.startswith("npu"):
        # Wherever torch_npu is installed, diffusers calls its kernels, also on tensors of another device.
        when_imported(
            "diffusers.utils.import_utils", lambda module: vars(module).update(_torch_npu_available=False)
        )
    workload: Workload = import_module(f"...kinds.{kind.replace('-', '_')}.build", __name__).build(request)
    return workload
