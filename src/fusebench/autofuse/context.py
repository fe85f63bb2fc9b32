"""What every stage of an autofuse run works with: its config, its folder and its device."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fusebench import processes, runs, secrets
from fusebench.autofuse.export import check_output
from fusebench.autofuse.ge_plan import given_material, survey
from fusebench.config.autofuse import AutofuseConfig
from fusebench.devices.discovery import Device, resolve_device, visible_devices
from fusebench.devices.health import watch
from fusebench.devices.lock import hold
from fusebench.errors import InputError
from fusebench.result import AutofuseResult

_SEES_GPU = "import sys, tensorflow as tf; sys.exit(not tf.config.list_physical_devices('GPU'))"


@dataclass(frozen=True, repr=False)
class RunContext:
    config: AutofuseConfig
    run_dir: Path
    device: Device

    @property
    def env(self) -> dict[str, str]:
        """Return what child processes add to our environment. It may hold secrets, so it is never stored."""
        return {**secrets.resolve_env(self.config.env), **self.device.env}

    @property
    def logs(self) -> Path:
        return self.run_dir / "logs"

    def add_facts(self, facts: dict[str, str | None]) -> None:
        """Extend the fingerprint in result.json."""
        known = runs.load_result(self.run_dir).fingerprint
        runs.update_result(self.run_dir, fingerprint=known | facts)

    def add_note(self, note: str) -> None:
        runs.update_result(self.run_dir, notes=[*runs.load_result(self.run_dir).notes, note])


def prepare_context(config: AutofuseConfig, run_dir: Path) -> RunContext:
    if config.output_path:
        check_output(Path(config.output_path))
    if config.engine == "ge" and not config.captures:
        # A fault in the files is worth knowing even on a machine without an NPU.
        survey(given_material(config), config.operators)
    env = secrets.resolve_env(config.env)
    name = config.device
    if name == "auto":
        name = "npu:0" if config.engine == "ge" else "cuda:0" if _tensorflow_has_gpu(config, env) else "cpu"
    try:
        device = resolve_device(name, config.device_options, env=env, needs_torch=False)
    except InputError as error:
        advice = " Without an NPU, try `fusebench run tf-autofuse`." if config.engine == "ge" else ""
        raise InputError(f"{error}{advice}") from None
    context = RunContext(config, run_dir, device)
    with runs.edit_result(run_dir, AutofuseResult) as result:
        result.engine, result.device = config.engine, device.name
    context.add_facts({"engine": config.engine, "device": device.name, **device.fingerprint})
    return context


def _tensorflow_has_gpu(config: AutofuseConfig, env: dict[str, str]) -> bool:
    command = [config.python or sys.executable, "-c", _SEES_GPU]
    return (
        bool(visible_devices("cuda", env))
        and processes.run(command, timeout_s=config.limits.load_s, env=env).ok
    )


@contextmanager
def exclusive_device(context: RunContext) -> Iterator[None]:
    options = context.config.device_options
    with (
        hold(context.device, options.wait_s, context.run_dir.name),
        watch(context.device, options) as watcher,
    ):
        try:
            yield
        finally:
            runs.update_result(context.run_dir, health=watcher.summary())
