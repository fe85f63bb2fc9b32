"""The config of an optimisation, made from the traits and the typed options that each declares."""

import dataclasses
import operator
from functools import cache, reduce
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, create_model, model_validator

from fusebench.config.base import FunctionReference, Model, Params, Text, checks_files, problem
from fusebench.config.dtype import short_dtype
from fusebench.config.signatures import check_call
from fusebench.errors import suggest
from fusebench.worker.optimizations.traits import Function, Share, Traits, catalogue, options_class, traits_of

_NOT_YES_OR_NO = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
_CHECKED: dict[Any, Any] = {
    int: Annotated[int, Field(gt=0), _NOT_YES_OR_NO],
    float: Annotated[float, Field(gt=0, allow_inf_nan=False), _NOT_YES_OR_NO],
    Share: Annotated[float, Field(gt=0, le=1), _NOT_YES_OR_NO],
    str: Text,
    list[str]: Annotated[list[Text], Field(min_length=1), _AS_LIST],
    Function: FunctionReference,
}


@dataclasses.dataclass(frozen=True)
class _Option:
    kind: Any
    about: str
    needed: bool

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


@cache
def _options(name: str) -> dict[str, _Option]:
    """Read an entry's typed options. Those that it declares itself come first."""
    options = {}
    for field in sorted(dataclasses.fields(options_class(name)), key=lambda field: field.kw_only is True):
        kind, about = get_args(field.type)
        if get_origin(kind) in (Union, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        options[field.name] = _Option(kind, about, field.default is field.default_factory)
    return options


class _Named(Model):
    name: str

    misspellings: ClassVar[dict[str, str]] = {"kind": "name", "type": "name"}

    @property
    def traits(self) -> Traits:
        return traits_of(dict(self))

    @model_validator(mode="after")
    def _check_options(self, info: ValidationInfo) -> "_Named":
        own = _options(self.name)
        for key, value in self:
            if value and key != "name" and key not in own:
                raise problem(f"this is an option of {' and '.join(_owners(key))}, not of {self.name}.", key)
        for key, option in own.items():
            value = getattr(self, key)
            if value and option.choices and value not in option.choices:
                raise problem(
                    f"'{value}' is not valid for {self.name}. {suggest(value, option.choices)}", key
                )
            if option.needed and not value:
                raise problem(f"the optimisation '{self.name}' needs '{key}'.")
            if option.kind is Function and checks_files(info):
                check_call(value, 1, dict(self)["params"], key=key)
        return self


def _owners(key: str) -> dict[str, _Option]:
    return {name: _options(name)[key] for name in catalogue() if key in _options(name)}


def _field(key: str) -> tuple[Any, Any]:
    """Make the one field that serves all the optimisations with an option of this name."""
    owners = _owners(key)
    about = " ".join(
        f"For {', '.join(name for name in owners if owners[name].about == text)}: {text}"
        for text in dict.fromkeys(option.about for option in owners.values())
    )
    kinds = list(dict.fromkeys(option.kind for option in owners.values()))
    if kinds == [dict[str, Any]]:
        return Params, Field(default_factory=dict, description=about)
    if all(option.choices for option in owners.values()):
        choices = dict.fromkeys(choice for option in owners.values() for choice in option.choices)
        kinds = [Annotated[Literal[tuple(choices)], BeforeValidator(short_dtype)]]
    return reduce(operator.or_, [_CHECKED.get(kind, kind) for kind in kinds]) | None, Field(
        None, description=about
    )


if TYPE_CHECKING:
    OptimizationConfig = _Named
else:
    OptimizationConfig = create_model(
        "OptimizationConfig",
        __base__=_Named,
        name=(
            Literal[tuple(catalogue())],
            Field(description="What to change. `python` calls your own function."),
        ),
        **{key: _field(key) for name in catalogue() for key in _options(name)},
    )


def _long_form(item: Any) -> Any:
    """Write `fused_rms_norm`, `opt.py:apply` and `autocast: bf16` as the mappings that they stand for."""
    if isinstance(item, str):
        return {"name": "python", "function": item} if ":" in item else {"name": item}
    if not isinstance(item, dict) or "name" in item:
        return item
    if "function" in item:
        return {"name": "python", **item}
    if len(item) != 1 or item.keys() & OptimizationConfig.misspellings.keys():
        return item
    ((name, options),) = item.items()
    if isinstance(options, str | int | float):
        declared = _options(name) if name in catalogue() else {}
        options = {next(iter(declared), "mode"): options}
    return {"name": name, **(options or {})} if isinstance(options, dict | None) else item


def _long_forms(items: Any) -> Any:
    return [_long_form(item) for item in (items if isinstance(items, list | tuple) else [items])]


def _without_conflicts(items: list[OptimizationConfig]) -> list[OptimizationConfig]:
    for at, item in enumerate(items):
        if clash := {other.name for other in items} & set(item.traits.get("conflicts", ())):
            raise problem(f"{item.name} cannot be combined with {min(clash)}.", at)
    return items


Optimizations = Annotated[
    list[OptimizationConfig], BeforeValidator(_long_forms), AfterValidator(_without_conflicts)
]
