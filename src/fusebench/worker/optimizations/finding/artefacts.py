"""Exports the model, or else its largest parts, and builds an engine's artefact of each call once."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..plans import PlanStore
from ..runtime.buckets import Buckets
from ..runtime.engines import Engine
from ..runtime.fingerprint import fingerprint
from ..runtime.handle import Call
from ..runtime.programs import products_in
from ..runtime.selecting import named_layers
from ..runtime.shapes import Form
from ..runtime.structure import Structure
from ..runtime.unsupported import Unsupported
from .buckets import plan_shapes
from .exports import exported
from .inference import RECORDS_GRADIENTS
from .site import Site, has_forward
from .traffic import at_each_form

NEVER_RAN = "no exported code ran, since the step's inputs have other shapes in every call"
# A recipe holds the weights once for each form.
_MOST_BYTES = 2 << 30
_MOST_FAILURES = 6
# Of the model's weights.
_LEAST_PART = 0.02
_ABOUT = "exported.json"


@dataclass(frozen=True)
class Artefact:
    form: Form
    digest: str
    folder: Path | None
    """None if the site has no folder. It is then built at its first call."""
    products: dict[str, str]
    """The layer of each node that is a linear layer or a convolution."""


@dataclass
class Exports:
    artefacts: list[Artefact] = field(default_factory=list)
    buckets: list[Buckets] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)

    def plan(self, engine: Engine, **settings: Any) -> Plan:
        forms = [artefact.form for artefact in self.artefacts]
        return {
            "steps": [{"forms": forms, **settings}],
            "targets": list(dict.fromkeys(form["layer"] for form in forms)),
            "refused": self.refused,
            "files": {
                engine.key(built.digest): str(built.folder) for built in self.artefacts if built.folder
            },
        }


def exports_of(site: Site, engine: Engine, shapes: Sequence[str | None], most_parts: int) -> Exports:
    """Export each entry with the first of `shapes` that works. One that fails gives way to its parts."""
    waiting = [name for name, _ in site.entries()]
    if any(entry["gradients"] for entry in site.outline["entries"]):
        raise NotApplied(RECORDS_GRADIENTS)
    if site.outline["state"]:
        raise NotApplied("the step changes the model's buffers")
    found, seen, faults = Exports(), set(waiting), dict[str, str]()
    while waiting and len(faults) < _MOST_FAILURES:
        name = waiting.pop(0)
        try:
            _add(site, engine, name, shapes, found)
        except (Unsupported, NotApplied) as error:
            faults[name] = str(error)
            parts = [part for part in _parts(site, name) if part not in seen]
            if len({built.form["layer"] for built in found.artefacts}) + len(waiting + parts) <= most_parts:
                seen.update(parts)
                waiting = sorted(waiting + parts, key=lambda part: -_bytes(site.module.get_submodule(part)))
    if not found.artefacts:
        raise NotApplied(next(iter(faults.values()), "the step does not call the model"))
    found.refused = [f"{name or 'The whole model'} is not exported: {why}" for name, why in faults.items()]
    return found


def _bytes(layer: nn.Module) -> int:
    return sum(weight.nbytes for weight in layer.parameters())


def _parts(site: Site, name: str) -> Iterator[str]:
    """Yield the blocks within a layer that hold a fair part of the weights. A single layer gains nothing."""
    least = _LEAST_PART * _bytes(site.module)
    for own, child in site.module.get_submodule(name).named_children():
        inner = f"{name}.{own}".lstrip(".")
        if not has_forward(child):
            yield from _parts(site, inner)
        elif next(child.children(), None) is not None and _bytes(child) >= least:
            yield inner


def _add(site: Site, engine: Engine, name: str, shapes: Sequence[str | None], found: Exports) -> None:
    entries, made, faults = [[name, "forward"]], list[Artefact](), list[Exception]()

    def visit(form: Form, call: Call, inputs: Structure, tensors: list[Tensor]) -> None:
        made.append(_artefact(site, engine, form, call, inputs, tensors))

    for choice in shapes:
        made.clear()
        try:
            forms, buckets = plan_shapes(site, entries, choice)
            layers = [form["layer"] for form in (*forms, *(built.form for built in found.artefacts))]
            if sum(_bytes(site.module.get_submodule(layer)) for layer in layers) > _MOST_BYTES:
                raise NotApplied(f"what is exported would hold over {_MOST_BYTES >> 30} GB of weights")
            at_each_form(site, entries, forms, visit)
        except (Unsupported, NotApplied) as error:
            faults.append(error)
            continue
        found.artefacts += made
        found.buckets += buckets
        return
    raise faults[0]


def _artefact(
    site: Site, engine: Engine, wanted: Form, call: Call, inputs: Structure, tensors: list[Tensor]
) -> Artefact:
    digest = _digest(call, inputs, wanted)
    if not site.folder:
        return Artefact(exported(call, inputs, tensors, wanted)[1], digest, None, {})

    def build(folder: Path) -> None:
        program, form = _exported_once(site, digest, lambda: exported(call, inputs, tensors, wanted))
        engine.build(program, folder)
        weights = {
            weight.data_ptr(): name
            for name, layer in named_layers(site.module)
            if isinstance(weight := getattr(layer, "weight", None), Tensor)
            and not isinstance(layer, nn.Embedding)
        }
        places = {node: program.constants[weight].data_ptr() for node, weight in products_in(program).items()}
        about = {
            "form": form,
            "digest": digest if form == wanted else _digest(call, inputs, form),
            "products": {node: weights[place] for node, place in places.items() if place in weights},
        }
        (folder / _ABOUT).write_text(json.dumps(about))

    folder = built_once(site.folder / f"{engine.name}-{engine.key(digest)}", engine.name, build)
    return Artefact(folder=folder, **json.loads((folder / _ABOUT).read_text()))


def _digest(call: Call, inputs: Structure, form: Form) -> str:
    try:
        return fingerprint(call, inputs, form)[0]
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise Unsupported(f"it does not run on made-up inputs: {_cause(error)}") from error


def _exported_once(site: Site, digest: str, attempt: Callable[[], tuple[Any, Form]]) -> tuple[Any, Form]:
    """Remember a failure, which is slow, and is the same for every engine."""
    assert site.folder
    failures = PlanStore(site.folder, {"not exported": digest})
    if known := failures.get([]):
        raise Unsupported(known["reason"])
    try:
        return attempt()
    except Unsupported as error:
        failures.put([], {"reason": str(error)})
        raise


def built_once(folder: Path, builder: str, build: Callable[[Path], None]) -> Path:
    """Return the folder, which `build` fills unless it is there. Others never see it half filled."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            build(draft)
            draft.chmod(folder.parent.stat().st_mode)
            # Another process may have been quicker.
            with suppress(OSError):
                draft.rename(folder)
        except (Unsupported, NotApplied, MemoryError):
            raise
        except Exception as error:
            raise Unsupported(f"{builder} cannot take it: {_cause(error)}") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
