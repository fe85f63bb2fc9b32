"""The kinds of workload. Each is a module with `build(request) -> Workload`."""

from importlib import import_module

from ..import_hooks import when_imported
from .base import Request, Workload

KINDS = {
    "command": "command",
    "generate": "generate",
    "hub": "hub",
    "pipeline": "pipeline",
    "python": "function",
    "sana-video": "sana_video",
    "sana-video-upstream": "sana_upstream",
    "train": "train",
}


def build_workload(kind: str, request: Request) -> Workload:
    if not request.device.startswith("npu"):
        # Wherever torch_npu is installed, diffusers calls its kernels, also on tensors of another device.
        when_imported(
            "diffusers.utils.import_utils", lambda module: vars(module).update(_torch_npu_available=False)
        )
    workload: Workload = import_module(f".{KINDS[kind]}", __name__).build(request)
    return workload
