"""Finding where fused_add_rms_norm goes."""

import json
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.findings import LayerFindings, Settings
from ..finding.flow import DataFlow, LayerCall, record
from ..finding.inline_trials import count_fused, sentences, try_steps
from ..finding.places import shortened
from ..finding.site import Proof, Site
from ..fused_rms_norm.apply import FusedNorm
from ..fused_rms_norm.find import may_be_a_norm, recognised
from ..runtime.selecting import select
from ..traits import LayerOptions
from .apply import apply


def find(site: Site, options: LayerOptions) -> Plan:
    root, flow = site.module, record(site)
    findings = LayerFindings(site)
    names = findings.names
    pairs: dict[str, tuple[str, Settings]] = {}
    reasons: dict[str, str] = {}
    for norm, settings in _norms_of_sums(flow):
        if norm not in site.allowed:
            continue
        terms = {_term_of(flow, call) for call in flow.calls[norm]}
        term = terms.pop() if len(terms) == 1 else None
        if isinstance(settings, str):
            reasons[names[norm]] = settings
        elif term is None:
            reasons[names[norm]] = "neither term of its sum comes straight from one layer"
        elif len(flow.calls[term]) != len(flow.calls[norm]) or names[term] in (
            taken for taken, _ in pairs.values()
        ):
            reasons[names[norm]] = "the layer before its sum also serves other places"
        else:
            pairs[names[norm]] = names[term], settings

    if pairs:
        tried = try_steps(site, "add_rms_norm", apply, _steps(root, pairs), list(pairs))
        # A kernel whose result is not always taken is time lost.
        tried.wrong |= tried.reasons
        reasons |= tried.left_alone(list(pairs), "it did not run again")
    passed = {norm: pair for norm, pair in pairs.items() if norm not in reasons}
    refused = sentences(root, reasons)
    if not passed:
        raise NotApplied(" ".join(refused[:3]) or "no RMSNorm layer is given the sum of two tensors")
    # The work moves from the norm to the sum, so only a block that holds both can be timed.
    blocks = (_caller_of_both(flow, findings, term, norm) for norm, (term, _) in passed.items())
    targets = list(dict.fromkeys(names[block] for block in blocks))
    return {"steps": _steps(root, passed), "targets": targets, "refused": refused}


def count(proof: Proof) -> int:
    return count_fused("add_rms_norm", proof.step)


def _norms_of_sums(flow: DataFlow) -> Iterator[tuple[nn.Module, Settings | str]]:
    for layer, calls in flow.calls.items():
        x = calls[0].input
        writer = flow.writers.get((x.memory, x.writes)) if x else None
        if not x or writer not in ("add", "add_") or not may_be_a_norm(layer, calls):
            continue
        fused = getattr(getattr(layer.forward, "fast", None), "__self__", None)
        found = vars(fused) if isinstance(fused, FusedNorm) else recognised(layer, x.shape)
        if not isinstance(found, dict):
            yield from [(layer, found)] if found else []
        elif writer == "add_":
            yield layer, "its sum is made in place"
        elif found.get("bias") or found.get("one_plus_weight") or not found.get("weight", "weight"):
            yield layer, "npu_add_rms_norm multiplies by a weight, and adds nothing to it or to the result"
        else:
            weight = found.get("weight", "weight")
            yield layer, {"eps": found["eps"], **({"weight": weight} if weight != "weight" else {})}


def _term_of(flow: DataFlow, norm: LayerCall) -> nn.Module | None:
    """Return the last layer to return a tensor that is then added to one of the norm's shape.

    The trial on a real step shows whether that is the sum which the norm is given.
    """
    latest, found = -1, None
    for layer, calls in flow.calls.items():
        for call in calls:
            if (
                call.output
                and norm.input
                and call.output.shape == norm.input.shape
                and call.end <= norm.start
            ):
                added = any(
                    read.operator == "add" and read.at < norm.start for read in flow.later_reads(call)
                )
                # Of two that end together, the later to be called is a layer like dropout, or an inner one.
                if added and call.end >= latest:
                    latest, found = call.end, layer
    return found


def _caller_of_both(flow: DataFlow, findings: LayerFindings, term: str, norm: str) -> nn.Module:
    root: nn.Module = findings.root
    block, _ = findings.block_of(map(root.get_submodule, (term, norm)))
    holders = (
        layer
        for layer in reversed(list(root.modules()))
        if layer in flow.calls and block in set(layer.modules())
    )
    return next(holders, root)


def _steps(root: nn.Module, pairs: dict[str, tuple[str, Settings]]) -> list[Settings]:
    """A pattern may stand for several layers only where the two lists then keep in step."""
    groups = defaultdict(list)
    for norm, (term, settings) in pairs.items():
        kind = [[part for part in name.split(".") if not part.isdecimal()] for name in (term, norm)]
        groups[json.dumps([settings, kind])].append((term, norm))
    steps: list[Settings] = []
    for key, members in groups.items():
        terms, norms = (_in_order(root, list(names)) for names in zip(*members, strict=True))
        steps.append({"terms": terms, "norms": norms, **json.loads(key)[0]})
    return steps


def _in_order(root: nn.Module, names: list[str]) -> list[str]:
    patterns = shortened(root, names)
    return patterns if select(root, patterns) == [root.get_submodule(name) for name in names] else names
