"""What the entries for other runtimes share: exporting, calibrating, and scoring layers by their profile."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..runtime.engines import Engine
from ..runtime.kernel_times import Kernel
from ..runtime.shapes import form_for
from ..runtime.unsupported import Unsupported
from .artefacts import Artefact, built_once, exports_of
from .layer_precision import chosen, errors_at_output, left_alone, scores_of
from .rounding import Rounding
from .site import Site
from .traffic import SeenCall, at_each_call

Samples = list[list[Tensor]]
Profile = list[list[Kernel]]
"""The kernels of each call."""

_MOST_PARTS = 32
_MOST_SAMPLES = 32
_PROFILED_CALLS = 6


@dataclass(frozen=True)
class Quantiser:
    write: Callable[[Path, Path, Samples, Collection[str]], None]
    """Takes an artefact's folder, the folder for its int8 form, real inputs, and the nodes to leave alone."""
    rounding: Rounding
    kinds: tuple[type[nn.Module], ...] = (nn.Module,)
    """The layers that it takes."""


def plan_in_runtime(
    site: Site,
    engine_for: Callable[[bool], Engine],
    dtype: str,
    quantiser: Quantiser | None,
    share: float | None,
) -> Plan:
    """`engine_for(int8)` computes in `dtype`. The runtime's own profile must show the precision."""
    if share and not quantiser:
        raise NotApplied("share needs int8")
    plain, engine = engine_for(False), engine_for(bool(quantiser))
    # One artefact for all sizes also serves the batches of an evaluation, and the groups of skip_padding.
    exports = exports_of(site, plain, ["dynamic", "static"], _MOST_PARTS)
    model = InRuntime(site, exports.artefacts)
    if quantiser:
        exempt: list[str] = []
        if share:
            scores = scores_of(
                site, f"{plain.name} {dtype}", partial(model.measure, quantiser, plain, engine)
            )
            names = chosen(scores, share)
            exempt = [score.name for score in scores if score.name not in names]
            exports.refused += left_alone(scores, names, "int8")
        exports.artefacts = model.quantised(quantiser, exempt)
    precision, profiles = "int8" if quantiser else dtype, model.profiles(engine, exports.artefacts)
    found = {kernel.precision for profile in profiles for kernels in profile for kernel in kernels}
    if site.folder and precision != "fp32" and precision not in found:
        raise NotApplied(f"its profile shows no matrix product or convolution in {precision}")
    return exports.plan(engine, int8=bool(quantiser))


class InRuntime:
    """The model as one runtime has it, from which its int8 forms are made."""

    def __init__(self, site: Site, plain: list[Artefact]) -> None:
        self._site, self.plain = site, plain

    @cached_property
    def _samples(self) -> list[Samples]:
        """The real inputs of each artefact."""
        found: list[Samples] = [[] for _ in self.plain]

        def note(call: SeenCall) -> None:
            for built, samples in zip(self.plain, found, strict=True):
                serves = built.form["layer"] == call.layer and form_for([built.form], call.inputs)
                if serves and len(samples) < _MOST_SAMPLES:
                    samples.append([tensor.detach().contiguous().clone() for tensor in call.tensors])

        layers = dict.fromkeys(built.form["layer"] for built in self.plain)
        at_each_call(self._site, [[layer, "forward"] for layer in layers], note)
        return found

    def quantised(self, quantiser: Quantiser, exempt: Collection[str] = ()) -> list[Artefact]:
        """Return the artefacts in int8, but for the layers in `exempt`."""
        made = []
        for built, samples in zip(self.plain, self._samples, strict=True):
            assert built.folder
            nodes = sorted(node for node, layer in built.products.items() if layer in exempt)
            if samples and not (nodes and len(nodes) == len(built.products)):
                suffix = hashlib.sha256(json.dumps(nodes).encode()).hexdigest()[:12]
                build = partial(_into, quantiser, built.folder, samples, nodes)
                folder = built_once(Path(f"{built.folder}-int8-{suffix}"), "its quantiser", build)
                built = replace(built, folder=folder)
            made.append(built)
        return made

    def profiles(self, engine: Engine, artefacts: Sequence[Artefact], calls: int = 1) -> Iterator[Profile]:
        """Profile some calls of each artefact, on a real input of middling size."""
        assert engine.profile
        for built, samples in zip(artefacts, self._samples, strict=True):
            if not (built.folder and samples):
                yield []
                continue
            sample = sorted(samples, key=lambda tensors: sum(map(Tensor.numel, tensors)))[len(samples) // 2]
            try:
                profiler = engine.profile(built.folder, built.form)
                for _ in range(calls):
                    profiler(sample)
                    profiler.read_times()
            except RuntimeError as error:
                raise Unsupported(f"it cannot run the model: {' '.join(str(error).split())[:300]}") from error
            yield profiler.kernels()

    def measure(
        self, quantiser: Quantiser, plain: Engine, lowered: Engine
    ) -> tuple[dict[nn.Module, float], dict[nn.Module, float]]:
        """Return each layer's error, from the same rounding in torch, and its saving, from two profiles."""
        site, names = self._site, {name for built in self.plain for name in built.products.values()}
        before, after = self._times_s(plain, self.plain), self._times_s(lowered, self.quantised(quantiser))
        saved_s = {name: before[name] - after[name] for name in before.keys() & after.keys()}
        # A runtime does not keep the name of every node that it fuses.
        usual_s = median(saved_s.values()) if saved_s else 0.0
        layers = [
            layer
            for layer, name in site.allowed.items()
            if name in names and isinstance(layer, quantiser.kinds)
        ]
        errors = errors_at_output(
            site,
            {layer: partial(quantiser.rounding.imitate, layer) for layer in layers},
        )
        return errors, {layer: saved_s.get(site.allowed[layer], usual_s) for layer in layers}

    def _times_s(self, engine: Engine, artefacts: Sequence[Artefact]) -> dict[str, float]:
        """Take each layer's best time, since other work on the machine can only add to it."""
        times_s: defaultdict[str, float] = defaultdict(float)
        profiles = self.profiles(engine, artefacts, _PROFILED_CALLS)
        for built, profile, samples in zip(artefacts, profiles, self._samples, strict=True):
            calls = [_by_layer_us(built, kernels) for kernels in profile]
            for layer in {layer for call in calls for layer in call}:
                times_s[layer] += 1e-6 * len(samples) * min(call[layer] for call in calls if layer in call)
        return times_s


def _by_layer_us(built: Artefact, kernels: Sequence[Kernel]) -> dict[str, float]:
    times_us: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        nodes = kernel.sources & built.products.keys()
        for node in nodes:
            times_us[built.products[node]] += kernel.us / len(nodes)
    return times_us


def _into(quantiser: Quantiser, source: Path, samples: Samples, nodes: list[str], target: Path) -> None:
    quantiser.write(source, target, samples, nodes)
