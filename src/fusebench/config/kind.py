"""What a kind of workload declares. Each folder of `kinds/` has one, and is found without being listed."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

from fusebench.config.base import Model
from fusebench.worker.readings import LATENCY

# By name, since the kinds are plug-ins: they build on this package and on those above it.
_PACKAGE = "fusebench.kinds"


class Kind:
    params: ClassVar[type[Model] | None] = None
    """The model of `workload.params`. Without one, they are the keyword arguments of the factory."""
    origins: ClassVar[tuple[str, ...]] = ()
    """The keys that can say where its model comes from, `model` and `factory`. It needs one of them."""
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Its own defaults for the config's other sections, such as `measure`."""
    inline_params: ClassVar[bool] = False
    """Its parameters may also stand directly under the workload or a variant."""
    has_model: ClassVar[bool] = True
    """Optimisations can be applied to it."""
    limits: ClassVar[tuple[str, ...]] = ()
    """The keys of `accuracy` that its `scores.py` reads."""
    least_calls: ClassVar[int] = 1
    """How many calls are checked, however long they take."""
    forced_tokens: ClassVar[bool] = False
    """Both sides are fed the baseline's tokens, and its scores decide. Free text is not compared."""
    batch_changes_data: ClassVar[bool] = False
    """With another batch its steps get other data, so the outputs cannot be compared."""
    private_calls: ClassVar[bool] = False
    """Its outputs may repeat private inputs, so none is kept."""
    items_advice: ClassVar[str | None] = None
    """How the user can say what one step gets done, if the kind cannot tell."""
    packages: ClassVar[tuple[str, ...]] = ()
    """What its worker imports."""
    extra: ClassVar[str | None] = None
    """The extra of fusebench that installs those packages."""
    position: ClassVar[int] = 100
    """Its place in the list of kinds that forms and messages show."""

    def with_factory(self) -> "Kind":
        """Return the kind as it is when the user's factory builds the model."""
        return self

    def check_variant(self, baseline: dict[str, Any], variant: dict[str, Any], *place: str | int) -> None:
        """Refuse a variant whose parameters cannot be compared with the baseline's."""

    def check_startable(self, params: dict[str, Any], env: Mapping[str, str], *place: str | int) -> None:
        """Refuse a side that cannot start on this machine."""

    def deciding_metric(self, params: Mapping[str, Any]) -> str:
        """Name the metric that decides, unless the config does."""
        return LATENCY

    def batch(self, params: Mapping[str, Any]) -> int | None:
        """Return the rows of a batch, if its builder can fill them with inputs that both sides share."""
        return None

    def with_fewer_steps(self, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        """If its step is a whole job of `steps`, list the other parameters to try with fewer of them."""
        return []

    def weight_keys(self, params: Mapping[str, Any]) -> list[str]:
        """List the parameters that name weights which a run loads."""
        return []

    def for_prefetch(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters whose files are fetched for use without a network."""
        return params

    def complete(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters with every default filled in, as a worker gets them."""
        return self.params.model_validate(params).model_dump(mode="json") if self.params else params

    def part(self, name: str) -> Any:
        """Import another file of the kind's folder, such as `scores`. Return None if it has none."""
        module = f"{type(self).__module__.rpartition('.')[0]}.{name}"
        return import_module(module) if find_spec(module) else None


@cache
def kinds() -> dict[str, Kind]:
    """Return every kind by its name in a config."""
    folders = (found.name for found in pkgutil.iter_modules(import_module(_PACKAGE).__path__) if found.ispkg)
    found = {name.replace("_", "-"): import_module(f"{_PACKAGE}.{name}.kind").KIND for name in folders}
    return dict(sorted(found.items(), key=lambda named: named[1].position))


def kind_of(name: object, factory: object = None) -> Kind:
    """Return the kind of this name. An unknown name gets one that declares nothing."""
    kind = kinds().get(str(name)) or Kind()
    return kind.with_factory() if factory else kind
