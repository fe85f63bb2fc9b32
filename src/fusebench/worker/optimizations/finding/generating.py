"""What the entries for text generation share in finding their place and proving their work."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...errors import NotApplied
from ...protocol import Plan
from ..decoding.loop import require_support
from ..runtime.handle import Handle
from .site import Proof, Site
from .swapping import swapped, watching

_ORIGINAL = "original loop: "


def can_generate(layer: object) -> bool:
    return any(kind.__name__ == "GenerationMixin" for kind in type(layer).__mro__)


def generating_models(site: Site) -> list[str]:
    """Return the names of the transformers models whose `generate` the step calls."""
    called: dict[Any, str] = {}

    def watched(model: Any) -> Any:
        def note(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            called[model] = site.allowed[model]
            return generate(*args, **kwargs)

        return watching(model.generate, note)

    if able := list(filter(can_generate, site.allowed)):
        with swapped((model, "generate", watched(model)) for model in able):
            site.probe()
    if not called:
        raise NotApplied("the step calls the generate of no transformers model")
    for model in called:
        require_support(model)
    return list(called.values())


def counts_with(site: Site, apply: Callable[..., Handle], step: dict[str, Any]) -> Counter[str]:
    """Run the workload's texts with one more entry, and return its counts."""
    handles: list[Handle] = []

    def noted(module: Any, **arguments: Any) -> Handle:
        handles.append(apply(module, **arguments))
        return handles[-1]

    with site.trying(noted, [step]):
        site.run_traffic()
    return handles[-1].counts


def require_count(counts: Counter[str], wanted: str) -> None:
    """Refuse an entry whose texts all went to the original loop, with the reason."""
    reasons = [name.removeprefix(_ORIGINAL) for name in counts if name.startswith(_ORIGINAL)]
    if reasons and not counts[wanted]:
        raise NotApplied(f"the step's generate needs transformers' own loop: {reasons[0]}")


def drafting_plan(site: Site, apply: Callable[..., Handle], step: dict[str, Any]) -> Plan:
    require_count(counts := counts_with(site, apply, step), "calls")
    if not counts["accepted"]:
        raise NotApplied(f"none of {counts['drafted']} guessed tokens was right on this workload's text")
    return {"steps": [step], "targets": step["models"], "refused": []}


def acceptance(proof: Proof) -> str:
    accepted, drafted, tokens, calls = map(proof.counted, ("accepted", "drafted", "tokens", "calls"))
    return (
        f"{accepted / max(drafted, 1):.0%} of the guessed tokens were accepted, which gave "
        f"{tokens / max(calls, 1):.2f} tokens for each call of the model."
    )
