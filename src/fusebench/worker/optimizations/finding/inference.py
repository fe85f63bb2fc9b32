"""One run of the step, for the optimisations that hold only while the weights stay as they are."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...errors import NotApplied
from ..runtime.selecting import SERVED_BY
from .findings import LayerFindings, Settings
from .site import Site

RECORDS_GRADIENTS = (
    "it is for inference, and the step records gradients. If it does not train, run it under torch.no_grad()"
)

PreHook = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""A hook before a layer's call: (layer, args, kwargs)."""


def run_inference(site: Site, layers: Iterable[nn.Module], hook: PreHook) -> None:
    with watching_inference(site, layers, hook):
        site.probe()


@contextmanager
def watching_inference(site: Site, layers: Iterable[nn.Module], hook: PreHook) -> Iterator[None]:
    """`hook` comes before each call of `layers`. A step that may train is refused."""

    def refuse_gradients(layer: nn.Module, args: object) -> None:
        if torch.is_grad_enabled() and any(
            weight.requires_grad for weight in layer.parameters(recurse=False)
        ):
            raise NotApplied(RECORDS_GRADIENTS)

    with ExitStack() as stack:
        for layer in site.module.modules():
            stack.enter_context(layer.register_forward_pre_hook(refuse_gradients))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def findings_of(
    site: Site, kinds: tuple[type[nn.Module], ...], judge: Callable[[Any, Any], Settings | str]
) -> LayerFindings:
    """`judge` gets each layer of these kinds with its input, and gives settings or why to leave it alone."""
    found = LayerFindings(site)
    outcomes: dict[nn.Module, Settings | str] = {}

    def hook(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer._parameters.get("weight") is None or type(layer.weight) is not nn.Parameter:
            outcomes[layer] = "its weight is not a plain parameter"
        elif not isinstance(outcomes.get(layer), str):
            outcomes[layer] = judge(layer, first_input(args, kwargs))

    run_inference(
        site,
        [layer for layer in site.allowed if isinstance(layer, kinds) and SERVED_BY not in vars(layer)],
        hook,
    )
    found.settle(outcomes)
    return found


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)
