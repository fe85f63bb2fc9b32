"""Checking that the saved copy of a model answers as the program's own did.

A pickle leaves out what a program keeps elsewhere, such as a changed global or a patched class.
"""

import json
import math
import sys
from operator import attrgetter
from pathlib import Path

import torch

from .. import sending
from ..leaves import leaves, name_of
from .records import Digest, ModelRecord

# Another process may round in another way.
_TOLERANCE = 1e-3
_GRAD_MODES = {"inference": torch.inference_mode, "off": torch.no_grad, "on": torch.enable_grad}


def digest_of(output: object) -> Digest:
    """Return the name, the shape and the mean size of each tensor in an output."""
    return {
        f"{name_of(path)} {list(leaf.shape)}": leaf.detach().abs().float().nan_to_num(0, 0, 0).mean().item()
        for path, leaf in leaves(output, objects=False)
        if isinstance(leaf, torch.Tensor) and leaf.numel() and leaf.dtype != torch.bool
    }


def check(order: str) -> None:
    """Repeat the first call on the copy, in a new Python. Exit with an error unless it gives the same."""
    given = json.loads(Path(order).read_text())
    sys.path[:0] = [folder for folder in given["import_path"] if folder not in sys.path]
    record: ModelRecord = given["model"]
    device, expected = record["device"], record["first_output"] or {}
    model, call = (
        sending.load(Path(str(file)), device, device)
        for file in (record["model_file"], record["first_call_file"])
    )
    dtype = getattr(torch, call["autocast"]) if call["autocast"] else None
    torch.set_rng_state(call["random_state"])
    with _GRAD_MODES[call["grad"]](), torch.autocast(device.partition(":")[0], dtype, enabled=bool(dtype)):
        found = digest_of(attrgetter(call["entry"])(model)(*call["args"], **call["kwargs"]))
    if found.keys() != expected.keys() or not all(
        math.isclose(found[name], size, rel_tol=_TOLERANCE) for name, size in expected.items()
    ):
        sys.exit("The copy gives another output than the program's model did.")
