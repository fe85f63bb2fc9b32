"""A deployment file: a config, and when it runs by itself."""

from datetime import datetime
from typing import Annotated, Any
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fusebench.config.base import Model, Name, Params, Text, problem
from fusebench.errors import suggest
from fusebench.files import plain, to_json


def _cron(expression: str) -> str:
    fields = expression.split()
    try:
        if len(fields) != 5:
            raise CronSimError("it needs five fields")
        next(CronSim(expression, datetime.now()))
    except (CronSimError, StopIteration) as error:
        reason = str(error).lower() or "it never happens"
        raise problem(
            f"'{expression}' is not valid ({reason}). '0 2 * * *' is every night at 02:00."
        ) from None
    return " ".join(fields)


def _timezone(name: str) -> str:
    known = available_timezones()
    if name not in known:
        hint = suggest(name, sorted(known))
        raise problem(
            f"'{name}' is not a time zone. {hint if hint.startswith('Did') else 'Try Asia/Shanghai.'}"
        )
    return name


def dotted(changes: Any) -> Any:
    """Write nested keys with dots, so that `measure: {budget_s: 5}` leaves the rest of `measure` alone."""
    if not isinstance(changes, dict):
        return changes
    flat = {}
    for key, value in plain(changes).items():
        if isinstance(value, dict) and value:
            flat.update({f"{key}.{inner}": item for inner, item in dotted(value).items()})
        else:
            flat[key] = value
    return flat


Changes = Annotated[Params, BeforeValidator(dotted)]


def as_overrides(changes: dict[str, Any]) -> list[str]:
    """Write the changes in the form that `--set` takes."""
    return [f"{key}={to_json(value)}" for key, value in changes.items()]


class Schedule(Model):
    name: Name
    """Tells this schedule from the deployment's others."""
    cron: Annotated[Text, AfterValidator(_cron)] | None = None
    """Minute, hour, day, month and weekday, such as `0 2 * * *`."""
    interval_s: float | None = Field(None, ge=1, le=10 * 365 * 86400)
    """The time from one start to the next, counted from midnight of 1 January 2024."""
    timezone: Annotated[str, AfterValidator(_timezone)]
    """A name from the IANA database, such as Asia/Shanghai."""
    active: bool | None = None
    """Whether it fires. Left out, it starts switched on and then follows its switch in the UI."""
    set: Changes = Field(default_factory=dict)
    """Settings that differ in this schedule's runs."""

    @model_validator(mode="after")
    def _check_timing(self) -> "Schedule":
        if (self.cron is None) == (self.interval_s is None):
            raise problem("give either 'cron' or 'interval_s'.")
        return self


class DeploymentFile(Model):
    config: Text
    """A preset's name, or a config file relative to this one."""
    set: Changes = Field(default_factory=dict)
    """Settings that differ in all of this deployment's runs. Set `name` to deploy a config twice."""
    schedules: list[Schedule] = Field(default_factory=list)
    """When it runs by itself."""

    @model_validator(mode="after")
    def _check_names(self) -> "DeploymentFile":
        names = [schedule.name for schedule in self.schedules]
        for at, name in enumerate(names):
            if name in names[:at]:
                raise problem(f"the name '{name}' is taken. Choose another.", "schedules", at, "name")
        return self
