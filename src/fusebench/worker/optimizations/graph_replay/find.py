"""Finding where graph_replay goes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.inference import RECORDS_GRADIENTS, run_inference
from ..finding.site import Proof, Site
from ..runtime.assumptions import interceptors
from ..traits import NoOptions
from .apply import CapturedCall, described, require_capture

NEVER_RAN = "nothing was replayed, since the model's arguments or attributes differ at each call"


def find(site: Site, options: NoOptions) -> Plan:
    names, device = [name for name, _ in site.entries()], site.device_kind
    layers = [site.module.get_submodule(name) for name in names]
    require_capture(device)
    if any(interceptors(inner) for layer in layers for inner in list(layer.modules())[1:]):
        raise NotApplied("its layers have hooks or wrappers, which a replay would not run")
    tried: list[nn.Module] = []

    def capture(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            raise NotApplied(RECORDS_GRADIENTS)
        for leaf in tree_flatten((args, kwargs))[0]:
            described(leaf, device, "takes")
        if layer not in tried:
            tried.append(layer)
            # This call also loads the kernels, which a capture could not do.
            if _changes_its_inputs(layer, args, kwargs):
                raise NotApplied("the model writes into its input, and a replay works on a copy")
            CapturedCall(layer.forward, device, args, kwargs)

    run_inference(site, layers, capture)
    if not tried:
        raise NotApplied("the step never calls the module itself")
    return {"steps": [{"layers": names, "device": device}], "targets": names, "refused": []}


def count(proof: Proof) -> int:
    # The first call with given shapes is never a replay.
    proof.step()
    return proof.rise_of("replays")


def _changes_its_inputs(root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    # Cloned outside inference mode, a tensor counts the writes to it.
    with torch.inference_mode(False):
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    root.forward(*args, **kwargs)
    return versions != [tensor._version for tensor in tensors]
