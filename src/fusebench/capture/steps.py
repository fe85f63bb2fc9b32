"""The steps of a profile run, each of which stores what it found."""

import logging
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fusebench import runs, secrets
from fusebench.capture import command as capture
from fusebench.capture import msprof
from fusebench.capture.watching import records_in, summary_of, with_hooks
from fusebench.config.profile import MsprofOptions, ProfileConfig, TorchOptions
from fusebench.devices.discovery import Device, devices_after, resolve_device
from fusebench.devices.health import watch
from fusebench.devices.lock import hold_all
from fusebench.errors import FusebenchError, InputError
from fusebench.files import plain
from fusebench.profiles.analysis import analyze_into
from fusebench.result import ProfileResult
from fusebench.worker.invocation import Invocation
from fusebench.worker.program.records import WatchSettings

logger = logging.getLogger(__name__)

_LOG = Path("logs", "command.log")
_PROFILE = "profile"


def find_device(config: ProfileConfig) -> Device:
    env = secrets.resolve_env(config.env)
    device = resolve_device(config.device, config.device_options, env=env, needs_torch=False)
    if device.kind == "npu":
        msprof.find_msprof(_environment(config, device))
    return device


def capture_command(config: ProfileConfig, device: Device, run_dir: Path) -> str | None:
    """Returns the profiler that recorded operators, if any did."""
    folder, log, output = run_dir / _PROFILE, run_dir / _LOG, run_dir / "output"
    output.mkdir()
    params = {"command": config.command, "config_dir": config.cwd}
    env = _environment(config, device)
    devices = [device, *devices_after(device, config.ranks, env)]
    launch = capture.launch_of(params, output, device=device.name, env=env, ranks=config.ranks)
    with runs.edit_result(run_dir, ProfileResult) as result:
        result.command, result.cwd, result.log = launch.command, str(launch.cwd), str(_LOG)
        result.device, result.fingerprint = device.name, device.fingerprint
    options = config.device_options
    with (
        hold_all(devices, options.wait_s, run_dir.name),
        watch(device, options) as watcher,
        _time_by_part(launch, run_dir) as launch,
    ):
        shown = secrets.mask(shlex.join(launch.command)).partition("\n")[0]
        logger.info("Running on %s: %.200s", device.name, shown, extra={"progress": 0.1})
        logger.info("What it prints goes to %s", log)
        if device.kind == "npu":
            captured = capture.capture_on_npu(launch, folder, config.msprof, log, config.timeout_s)
        else:
            captured = capture.capture_on_host(launch, folder, config.torch, log, config.timeout_s)
    with runs.edit_result(run_dir, ProfileResult) as result:
        result.profiler, result.usage, result.health = (
            captured.profiler,
            plain(captured.usage),
            watcher.summary(),
        )
        result.capture_notes = [*_unused_options(config, device), *captured.notes]
    capture.raise_if_failed(captured, launch, log)
    return captured.profiler


@contextmanager
def _time_by_part(launch: Invocation, run_dir: Path) -> Iterator[Invocation]:
    """Yield the launch with the hooks that watch a Python program, and then store what they saw."""
    with tempfile.TemporaryDirectory(dir=run_dir) as folder:
        settings: WatchSettings = {
            "folder": folder,
            "keep_calls": False,
            "model_limit_bytes": 0,
            "time_layers": True,
            "cloudpickle": "",
        }
        yield replace(launch, env=with_hooks(launch.env, settings))
        if records := [record for record in records_in(Path(folder)) if record["has_torch"]]:
            with runs.edit_result(run_dir, ProfileResult) as result:
                result.program = summary_of(records[0])


def export_capture(config: ProfileConfig, device: Device, run_dir: Path) -> None:
    env, log = _environment(config, device), run_dir / "logs" / "export.log"
    msprof.export(run_dir / _PROFILE, env=env, log=log, timeout_s=config.timeout_s)


def analyze_capture(run_dir: Path) -> None:
    logger.info("Analysing the profile", extra={"progress": 0.8})
    try:
        analyze_into(run_dir / _PROFILE, run_dir)
    except InputError as error:
        # The files are the profiler's work, not the user's input.
        raise FusebenchError(f"The capture is kept, but `fusebench analyze` says: {error}") from None


def _environment(config: ProfileConfig, device: Device) -> dict[str, str]:
    return {**secrets.resolve_env(config.env), **device.env}


def _unused_options(config: ProfileConfig, device: Device) -> list[str]:
    if device.kind == "npu" and config.torch != TorchOptions():
        return ["An NPU is profiled with msprof, so the options for torch.profiler had no effect."]
    if device.kind != "npu" and config.msprof != MsprofOptions():
        return [f"The program ran on {device.name}, so the options for msprof had no effect."]
    return []
