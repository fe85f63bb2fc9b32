"""What is run: a kind of workload, with its model and its parameters."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import (
    Environment,
    FunctionReference,
    Model,
    Params,
    Text,
    absolute,
    checks_files,
    existing_path,
    problem,
)
from fusebench.config.kind import Kind, kind_of, kinds
from fusebench.config.signatures import check_call
from fusebench.config.validation import validate_within

if TYPE_CHECKING:
    KindName = str
else:
    KindName = Literal[tuple(kinds())]

DEFAULT_KIND = next(iter(kinds()))
_MOST_RANKS = 64


def _folder_or_name(model: str, info: ValidationInfo) -> str:
    if model.startswith(("/", ".", "~")) and not Path(model).is_dir():
        return existing_path(model, info)
    beside = absolute(model, info)
    return str(beside) if model and beside.is_dir() and not Path(model).is_dir() else model


class WorkloadConfig(Model):
    kind: KindName = DEFAULT_KIND
    """A built-in model, a pretrained one (hub, generate, train, pipeline), your function or any command."""
    factory: FunctionReference | None = None
    """For kind python, train or pipeline: `model.py:build`, relative to this file, or `package:build`."""
    model: Annotated[Text, AfterValidator(_folder_or_name)] | None = None
    """For kind hub, generate, train or pipeline: the model's name on the hub, or its folder."""
    ranks: int | None = Field(None, ge=1, le=_MOST_RANKS)
    """Processes a side, joined by torch.distributed. Each takes an accelerator, from `device` on."""
    params: Params = Field(default_factory=dict)
    """The kind's parameters; for kind python, keyword arguments of the factory."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for both sides."""

    @property
    def definition(self) -> Kind:
        return kind_of(self.kind, self.factory)

    def factory_arguments(self, changes: Params) -> Params:
        """Return the factory's keyword arguments. A kind with parameters of its own gives it none."""
        return {} if self.definition.params else merged(self.params, changes)

    @model_validator(mode="before")
    @classmethod
    def _check_params(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        name = str(data.get("kind", DEFAULT_KIND))
        kind = kind_of(name, data.get("factory"))
        # Under a misspelt kind too, so that the error is about the kind.
        data = with_inline_params(data, kind if name in kinds() else None)
        if not isinstance(data.get("params"), dict):
            return data
        return data | {"params": checked_params(kind, data["params"], info)}

    @model_validator(mode="after")
    def _check_kind(self, info: ValidationInfo) -> "WorkloadConfig":
        origins = self.definition.origins
        given = [key for key in ("factory", "model") if getattr(self, key) is not None]
        if origins and not set(origins) & set(given):
            raise problem(f"kind {self.kind} needs {' or '.join(map(repr, origins))}.")
        for key in given:
            if key not in origins:
                takers = " or ".join(name for name, kind in kinds().items() if key in kind.origins)
                raise problem(f"only kind {takers} takes this key, and the kind is {self.kind}.", key)
        if len(given) > 1:
            raise problem("give 'model' or 'factory', not both.", "factory")
        if self.factory and checks_files(info):
            check_call(self.factory, 1, self.factory_arguments({}))
        return self


def with_inline_params(data: Any, kind: Kind | None = None) -> Any:
    """Move the parameters that stand directly under a workload or a variant into its `params`.

    Without `kind`, those of every kind that allows it are moved.
    """
    if not isinstance(data, dict):
        return data
    models = [own.params for own in ([kind] if kind else kinds().values()) if own.inline_params]
    keys = data.keys() & {key for model in models if model for key in model.model_fields}
    if not keys or not isinstance(params := data.get("params") or {}, dict):
        return data
    rest = {key: value for key, value in data.items() if key not in keys}
    return rest | {"params": merged(params, {key: data[key] for key in keys})}


def checked_params(
    kind: Kind, params: dict[str, Any], info: ValidationInfo, *place: str | int, over: Params | None = None
) -> dict[str, Any]:
    """Validate `params`, merged `over` others. Paths become absolute, and no default is added."""
    if not kind.params:
        return params
    checked = validate_within(kind.params, merged(over or {}, params), info, *place, "params")
    dumped = checked.model_dump(mode="json", exclude_unset=True)
    return {key: value for key, value in dumped.items() if key in params or key not in (over or {})}


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Lay `changes` over `base`, through nested mappings. Lists are replaced whole."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result
