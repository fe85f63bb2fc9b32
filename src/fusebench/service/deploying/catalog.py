"""What gets deployed: every flow, every preset, the user's configs, and their schedules."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from fusebench.config.base import JobConfig
from fusebench.config.jobs import JOBS
from fusebench.config.loading import MAX_CONFIG_BYTES, load_config, set_value
from fusebench.config.presets import presets
from fusebench.config.schedule import DeploymentFile, Schedule, as_overrides
from fusebench.config.stored import without_secrets
from fusebench.config.validation import validate_parsed
from fusebench.config.yaml import Parsed, parse_yaml
from fusebench.errors import InputError
from fusebench.files import plain, read_text
from fusebench.service.deploying.form import form_of, portable, submitted_config

_FOLDER = "deployments"
_DEMO = "sana-video"
# So that a blank form runs as it is shown.
_STARTERS: dict[str, dict[str, Any]] = {
    "benchmark": {"variants": [{"name": "control"}]},
    "suite": {"models": [_DEMO]},
}
_FORBIDDEN_IN_NAMES = "/%&><"


@dataclass(frozen=True)
class DeployedSchedule:
    schedule: Schedule
    parameters: dict[str, Any]
    """Only what differs from the deployment's."""
    starts_active: bool = True


@dataclass(frozen=True)
class Deployment:
    config: dict[str, Any]
    """Whole for a preset or a file; little but `flow` and `name` for a flow's blank form."""
    timers: Sequence[DeployedSchedule] = field(default_factory=tuple)
    file: Path | None = field(default=None, compare=False)
    """The user's deployment file."""
    alias: str | None = None

    @property
    def name(self) -> str:
        return self.alias or str(self.config["name"])

    @property
    def flow(self) -> str:
        return str(self.config["flow"])


def read_catalog(configs: Sequence[str] = (), schedules: Path | None = None) -> list[Deployment]:
    """Read all deployments. Under one flow and name, a file replaces a preset, and a deployment file both."""
    found = [Deployment({"flow": flow, "name": flow, **_STARTERS.get(flow, {})}) for flow in JOBS]
    found += [Deployment(portable(load_config(path, check_files=False))) for path in presets().values()]
    # The UI lists ten deployments a page, by name.
    found += [replace(entry, alias="demo") for entry in found if entry.name == _DEMO]
    own = [(name, Deployment(_deployable(load_config(name, check_files=False), name))) for name in configs]
    if schedules is None and not Path(_FOLDER).is_dir():
        # Nobody asked for the examples, so they must not start work by themselves.
        for path in _files(Path(str(resources.files(f"fusebench.{_FOLDER}")))):
            example = read_deployment(path)
            timers = [replace(timer, starts_active=False) for timer in example.timers]
            found.append(Deployment(example.config, timers))
        scheduled = []
    else:
        scheduled = [(str(path), read_deployment(path)) for path in _files(schedules or Path(_FOLDER))]
    for group in (own, scheduled):
        _check_names(group)
        found += [deployment for _, deployment in group]
    return list({(deployment.flow, deployment.name): deployment for deployment in found}.values())


def read_deployment(path: Path) -> Deployment:
    folder = path.absolute().parent
    parsed = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path))
    file = validate_parsed(DeploymentFile, parsed, folder, False)
    beside = folder / Path(file.config).expanduser()
    try:
        is_preset = file.config in presets() and not beside.is_file()
        is_path = "/" in file.config or "." in file.config or beside.is_file()
        config = load_config(beside if is_path and not is_preset else file.config, check_files=False)
    except InputError as error:
        raise InputError(f"{path}, line {parsed.line_of(('config',))}: config: {error}") from None
    config = _changed(config, file.set, f"{path}, line {parsed.line_of(('set',))}", folder)
    timers = []
    for at, schedule in enumerate(file.schedules):
        place = f"{path}, line {parsed.line_of(('schedules', at, 'set'))}"
        scheduled = _changed(config, schedule.set, place, folder)
        timers.append(
            DeployedSchedule(schedule, _differences(portable(config), _deployable(scheduled, place)))
        )
    return Deployment(_deployable(config, str(path)), timers, path.absolute())


def _files(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    if not place.is_dir():
        raise InputError(f"--schedules {place}: there is no such file or folder.")
    return [
        path
        for path in sorted(place.iterdir())
        if path.suffix.lower() in (".yaml", ".yml") and path.stem != "prefect" and path.name[0] != "."
    ]


def _check_names(group: Sequence[tuple[str, Deployment]]) -> None:
    origins: dict[tuple[str, str], str] = {}
    for origin, deployment in group:
        if set(deployment.name) & set(_FORBIDDEN_IN_NAMES):
            raise InputError(
                f"{origin}: Prefect refuses a name with any of {_FORBIDDEN_IN_NAMES}. Change it."
            )
        first = origins.setdefault((deployment.flow, deployment.name), origin)
        if first != origin:
            raise InputError(f"{origin}: {first} already deploys '{deployment.name}'. Set another 'name'.")


def _deployable(config: JobConfig, origin: str) -> dict[str, Any]:
    return portable(without_secrets(config, origin))


def _changed(config: JobConfig, changes: Mapping[str, Any], place: str, folder: Path) -> JobConfig:
    data = plain(config)
    try:
        for key, value in changes.items():
            set_value(data, key, copy.deepcopy(value))
    except InputError as error:
        raise InputError(f"{place}: {str(error).removeprefix('--')}") from None
    return validate_parsed(type(config), Parsed(f"{place}: set", data), folder, False)


def _differences(deployed: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Find the parameters that turn a deployment's config into `wanted`, as form fields where possible."""
    form = form_of(deployed)
    fields = {
        key: value
        for key, value in form_of(wanted).values.items()
        if key in form.schema["properties"] and value != form.values.get(key)
    }
    try:
        reached = portable(submitted_config(deployed, fields, check_files=False))
    except InputError:
        fields, reached = {}, deployed
    rest = {key: value for key, value in wanted.items() if reached[key] != value}
    return fields | ({"set": as_overrides(rest)} if rest else {})
