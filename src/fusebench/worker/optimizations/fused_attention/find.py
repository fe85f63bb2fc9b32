"""Finding where fused_attention goes."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.inline_trials import count_fused, running_layers, sentences, try_steps
from ..finding.places import shortened
from ..finding.site import Proof, Site
from ..traits import LayerOptions
from .apply import PRODUCTS, apply
from .scores import Scores

_NOT_A_CHAIN = "more than a scale and a mask lies between its product and its softmax, or no product follows"


class _Watching(TorchFunctionMode):
    def __init__(self, running: list[str]) -> None:
        self._running = running
        self._before_softmax: list[str] | None = None
        self.calling: dict[str, None] = {}
        self.written_out: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name == "scaled_dot_product_attention" and self._running:
            self.calling[self._running[-1]] = None
        elif name in PRODUCTS and isinstance(result, Tensor) and result.dim() > 2:
            self._before_softmax = list(self._running)
        elif name == "softmax" and self._before_softmax and result.dim() > 2:
            # Either call may be in a layer of its own. The innermost that holds both is the place.
            shared = [holder for holder in self._before_softmax if holder in self._running]
            self.written_out.update(dict.fromkeys(shared[-1:]))
            self._before_softmax = None
        return result


def find(site: Site, options: LayerOptions) -> Plan:
    root = site.module
    with running_layers(root) as running, _Watching(running) as seen:
        site.probe()
    allowed = set(site.allowed.values())
    candidates = [name for name in seen.calling | seen.written_out if name in allowed]
    kinds = {"calling": seen.calling, "written_out": seen.written_out}
    places = {key: [name for name in names if name in allowed] for key, names in kinds.items()}
    if not candidates:
        raise NotApplied("no layer calls scaled_dot_product_attention, or takes the softmax of a product")
    tried = try_steps(site, "attention", apply, [places], candidates)
    if any(type(argument) is Scores for argument in tried.output):
        tried.wrong |= dict.fromkeys(seen.written_out, "the step returns attention weights")
    # Fusing saves nothing where the scores are computed as well.
    tried.wrong |= {name: tried.reasons[name] for name in seen.written_out if name in tried.reasons}
    passed = tried.passed()
    refused = sentences(root, tried.left_alone(candidates, _NOT_A_CHAIN))
    if not passed:
        raise NotApplied(" ".join(refused[:3]))
    plan = {key: shortened(root, (name for name in names if name in passed)) for key, names in places.items()}
    return {
        "steps": [{key: names for key, names in plan.items() if names}],
        "targets": passed,
        "refused": refused,
    }


def count(proof: Proof) -> int:
    return count_fused("attention", proof.step)
