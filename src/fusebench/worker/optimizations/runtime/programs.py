"""What a runtime other than torch must know of an exported program, and NumPy arrays for its inputs."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .unsupported import Unsupported

_PRODUCTS = ("linear", "conv1d", "conv2d", "conv3d")
_DTYPES = (torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_LIMITS = "limits.json"


def library(name: str, telemetry_off: str) -> Any:
    """Import a runtime. Both report their use from the moment of the import, unless a variable is set."""
    os.environ.setdefault(telemetry_off, "1")
    try:
        return import_module(name)
    except ImportError as error:
        raise Unsupported(f"it needs {name} ({error}). Run: pip install {name}") from None


def products_in(program: Any) -> dict[str, str]:
    """Return the node of each linear layer and convolution, with the name of its weight's constant."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    return {
        node.name: constants[node.args[1].name]
        for node in program.graph.nodes
        if _operator(node) in _PRODUCTS and node.args[1].name in constants
    }


def _operator(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def write_limits(program: Any, folder: Path) -> None:
    """Note the inputs that index an embedding. Raises Unsupported for a type that a runtime would change."""
    for node in program.graph.nodes:
        dtype = getattr(node.meta.get("val"), "dtype", torch.float32)
        if dtype in (torch.float16, torch.bfloat16) or (
            dtype not in _DTYPES and (node.name in program.graph_signature.user_inputs or _is_output(node))
        ):
            raise Unsupported(f"it computes in {dtype}. Load the model in fp32, and call it without autocast")
    inputs, limits = list(program.graph_signature.user_inputs), dict[int, int]()
    for node in program.graph.nodes:
        if _operator(node) == "embedding":
            table, indices = node.args[:2]
            while _operator(indices) in ("view", "reshape", "to", "contiguous"):
                indices = indices.args[0]
            if indices.name in inputs:
                number, rows = inputs.index(indices.name), int(table.meta["val"].shape[0])
                limits[number] = min(rows, limits.get(number, rows))
    (folder / _LIMITS).write_text(json.dumps(limits))


def _is_output(node: Any) -> bool:
    return any(user.op == "output" for user in node.users)


def read_limits(folder: Path) -> dict[int, int]:
    return {int(number): rows for number, rows in json.loads((folder / _LIMITS).read_text()).items()}


def copy_limits(source: Path, target: Path) -> None:
    (target / _LIMITS).write_bytes((source / _LIMITS).read_bytes())


def arrays_of(tensors: Sequence[Tensor], limits: Mapping[int, int]) -> list[Any]:
    """As torch does, refuse an index beyond an embedding. A runtime would give zeros, or another row."""
    arrays = [tensor.detach().numpy() for tensor in tensors]
    for number, rows in limits.items():
        if arrays[number].size and not 0 <= arrays[number].min() <= arrays[number].max() < rows:
            raise IndexError(f"index out of range: the embedding has {rows} rows")
    return arrays
