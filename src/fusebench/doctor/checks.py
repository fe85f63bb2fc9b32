"""The checks of the self-test: each path to a device that a run takes, on a tiny model, in real workers."""

import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fusebench import processes
from fusebench.accuracy.metrics import compare_tensors
from fusebench.autofuse.ge_check import check_replay
from fusebench.autofuse.ge_library import NoLibrary
from fusebench.capture.command import profile_side
from fusebench.capture.msprof import find_msprof
from fusebench.config.device import Profiling
from fusebench.config.kernel import KernelConfig
from fusebench.config.measure import Limits
from fusebench.custom_kernels.launch import launch
from fusebench.custom_kernels.reading import read_launches
from fusebench.devices.discovery import VENDORS, Device, devices_after, shares_collectives
from fusebench.devices.interpreter import package_versions
from fusebench.devices.lock import hold
from fusebench.errors import FusebenchError
from fusebench.files import write_json
from fusebench.logs import log_tail
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault, Worker, start_worker
from fusebench.profiles.analysis import analyze
from fusebench.reports.analyze import summary
from fusebench.worker.session import Session

_MODEL = Path(__file__).parents[1] / "worker" / "self_test_model.py"
_PROFILER_SCRIPT = Path(__file__).with_name("profiler_script.py")
_LIMIT_S = 300
_LIMITS = Limits(load_s=_LIMIT_S, stage_s=_LIMIT_S)
# A few roundings of each type. A kernel that ignores the weight or epsilon is off by 0.07 or more.
_MAX_RELATIVE_L2 = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
# Devices multiply float32 in narrower types by default, such as HF32, TF32 or float16.
_NARROW = _MAX_RELATIVE_L2["bfloat16"]


class NotApplicable(Exception):
    """The check does not apply here."""


class DeviceCheck(NamedTuple):
    title: str
    run: Callable[[], str]
    """Returns what it saw."""
    needs: str | None = "load"
    """The earlier check without which it has nothing to work on."""


class DeviceChecks:
    """They share a worker, which is replaced after any failure. All that they write is in `folder`."""

    def __init__(self, device: Device, python: str, folder: Path) -> None:
        self.device = device
        self.folder = folder
        self._workers = ExitStack()
        self._worker: Worker | None = None
        settings = {"factory": f"{_MODEL}:build"}
        self._plain = Side(
            "plain", "python", folder, device.name, {}, settings, env=device.env, python=python
        )

    def listed(self) -> list[DeviceCheck]:
        kind = self.device.kind
        checks = [DeviceCheck("health", self.health, None)] if kind in VENDORS else []
        checks += [
            DeviceCheck("load", self.load, None),
            DeviceCheck("step", self.step),
            DeviceCheck("peak memory", self.memory),
            DeviceCheck("convolution, 2-D", partial(self.against_host, "conv2d")),
            DeviceCheck("convolution, 3-D", partial(self.against_host, "conv3d")),
            DeviceCheck("attention", partial(self.against_host, "attention")),
            *(
                DeviceCheck(f"fused RMSNorm, {dtype}", partial(self.rms_norm, dtype))
                for dtype in _MAX_RELATIVE_L2
            ),
            DeviceCheck("1x1 convolution as matmul", partial(self.changed, "conv1x1_as_matmul", "conv2d")),
            DeviceCheck("autocast", self.autocast),
            DeviceCheck("compile", self.compile),
            *([DeviceCheck("two groups of ranks", self.ranks)] if kind in VENDORS else []),
            DeviceCheck("profile", self.profile),
        ]
        if kind != "npu":
            return [
                *checks,
                DeviceCheck("read profile", partial(self.read, "profile"), "profile"),
                DeviceCheck("Profiler", self.profiler),
                DeviceCheck("trace a command", self.command),
            ]
        return [
            *checks,
            DeviceCheck("parse profile", self.parse, "profile"),
            DeviceCheck("read profile", partial(self.read, "profile"), "parse profile"),
            DeviceCheck("profile as a database", self.database),
            DeviceCheck("Profiler", self.profiler),
            DeviceCheck("msprof", self.command),
            DeviceCheck("msprof op", self.kernel),
            DeviceCheck("msprof op simulator", partial(self.kernel, simulated=True)),
            DeviceCheck("GE replay", self.ge_replay, None),
        ]

    def end_worker(self) -> None:
        self._workers.close()
        self._worker = None

    def _running(self) -> Worker:
        if self._worker is None:
            self._worker = self._workers.enter_context(
                start_worker(self._plain, self.folder / "worker.log", _LIMITS)
            )
        return self._worker

    def _loaded(self, **params: object) -> Worker:
        worker = self._running()
        worker.load(replace(self._plain, params=params))
        return worker

    def health(self) -> str:
        reading = VENDORS[self.device.kind].read(self.device.address, self.device.env)
        if reading.memory_total_mb is None:
            raise FusebenchError("The tool answered, but its memory figures could not be read.")
        listed = "no process table" if reading.processes is None else f"{len(reading.processes)} processes"
        return f"{reading.memory_total_mb:,.0f} MB of memory, {listed}"

    def load(self) -> str:
        described = self._loaded().ask(Session.fingerprint, "plain")
        write_json(self.folder / "fingerprint.json", {"host": self.device.fingerprint, "worker": described})
        return f"opened {described['device_name']} and copied a model to it"

    def step(self) -> str:
        return f"ran and synchronised; {self.against_host('norm')}"

    def memory(self) -> str:
        memory = self._loaded().ask(Session.memory, "plain")
        if not memory["peak_bytes"] or memory["free_bytes"] is None:
            raise FusebenchError(f"No memory in use was reported: {memory}.")
        return f"peak {memory['peak_bytes'] / 2**20:,.1f} MB, {memory['free_bytes'] >> 20:,} MB free"

    def against_host(self, layers: str) -> str:
        worker = self._loaded(layers=layers)
        worker.step("plain")
        worker.load(replace(self._plain, name="host", params={"layers": layers, "on_host": True}))
        return self._agreement("host", "plain", "the CPU's result", _NARROW)

    def changed(
        self,
        name: str,
        layers: str = "norm",
        dtype: str = "float32",
        most: float = _NARROW,
        options: Mapping[str, str] = {},
    ) -> str:
        params = {"layers": layers, "dtype": dtype}
        worker = self._loaded(**params)
        # With the same parameters, since a stored plan is found by them.
        changed = replace(
            self._plain, name="changed", params=params, optimizations=[{"name": name, **options}]
        )
        worker.load(changed, reuse="plain")
        worker.ask(Session.prove, "changed")
        return self._agreement("plain", "changed", "the unchanged model", most)

    def _agreement(self, reference: str, actual: str, what: str, most: float) -> str:
        folders = [self.folder / "outputs" / name for name in (reference, actual)]
        for folder in folders:
            self._running().ask(Session.save_output, folder.name, str(folder))
        metrics = compare_tensors(*(np.load(folder / "0.npy") for folder in folders))
        shutil.rmtree(self.folder / "outputs")
        error = metrics.relative_l2
        if error is None or metrics.actual_nan or metrics.actual_inf:
            raise FusebenchError("The output is all zeros, or has NaN or Inf.")
        if error > most:
            raise FusebenchError(f"It differs from {what} by {error:.1e} (relative L2).")
        return f"within {error:.1e} of {what} (relative L2)"

    def rms_norm(self, dtype: str) -> str:
        try:
            self._loaded(dtype=dtype).step("plain")
        except SideFault as fault:
            if dtype == "bfloat16":
                self.end_worker()
                raise NotApplicable(f"the model itself does not run in bfloat16: {fault.reason}") from None
            raise
        return self.changed("fused_rms_norm", dtype=dtype, most=_MAX_RELATIVE_L2[dtype])

    def autocast(self) -> str:
        # The first 910 has no bfloat16.
        return self.changed("autocast", options={"dtype": "bf16" if self.device.kind == "cpu" else "fp16"})

    def compile(self) -> str:
        try:
            return self.changed("torch_compile")
        except SideFault:
            triton = package_versions(["triton-ascend"], self._plain.python, self.device.env)["triton-ascend"]
            if self.device.kind == "npu" and not triton:
                self.end_worker()
                raise NotApplicable("Ascend's Triton is not installed (pip install triton-ascend)") from None
            raise

    def ranks(self) -> str:
        """Keeps two groups alive on this card and the next, as the two sides of a trial do."""
        self.end_worker()
        if not shares_collectives(self.device):
            raise NotApplicable("this card holds one group at a time, so sides are timed in turn")
        with ExitStack() as stack:
            try:
                (second,) = devices_after(self.device, 2)
                stack.enter_context(hold(second, 0, "fusebench doctor --self-test"))
            except FusebenchError:
                raise NotApplicable("it needs the next device too, and that is absent or locked") from None
            if VENDORS[second.kind].read(second.address, second.env).processes:
                raise NotApplicable(f"it needs {second.name} too, and another process is using that")
            side = replace(self._plain, ranks=2)
            for name in ("first", "second"):
                worker = stack.enter_context(start_worker(side, self.folder / f"{name}-group.log", _LIMITS))
                worker.load(side)
                worker.step(side.name)
        return f"both met at a barrier, on {self.device.name} and {second.name}"

    def profile(self, name: str = "profile", export: Literal["text", "db"] = "text") -> str:
        options = Profiling(steps=2, warmup_steps=1, memory=True, stacks=True, export=export).model_dump()
        self._loaded().ask(Session.profile, "plain", str(self.folder / name), options, [])
        return "2 steps recorded, with shapes, stacks and memory"

    def parse(self, name: str = "profile") -> str:
        self.end_worker()
        self._running().ask(Session.parse_profiles, "plain", str(self.folder / name))
        return "parsed in a fresh process"

    def database(self) -> str:
        self.profile("database", "db")
        try:
            self.parse("database")
        except SideFault:
            # torch_npu asks msprof in the same way.
            usage = processes.run(
                [find_msprof(self.device.env), "--help"], timeout_s=_LIMIT_S, env=self.device.env
            )
            if usage.ok and "--type" not in usage.output:
                raise NotApplicable("this CANN's msprof cannot export a database") from None
            raise
        return self.read("database")

    def read(self, name: str) -> str:
        entries = summary(analyze(self.folder / name))["devices"]
        on_host = self.device.kind == "cpu"
        ops = [op for entry in entries if on_host or entry.get("kind") != "host" for op in entry["ops"] or ()]
        if not ops:
            raise FusebenchError("The profile holds no work of this device.")
        return f"{sum(op['count'] for op in ops)} calls of {len(ops)} operators"

    def profiler(self) -> str:
        self.end_worker()
        if self._plain.python != sys.executable:
            raise NotApplicable("it runs only in fusebench's own interpreter")
        command = [
            sys.executable,
            str(_PROFILER_SCRIPT),
            self.device.name,
            str(self.folder / "timeline.json"),
        ]
        log = self.folder / "profiler.log"
        finished = processes.run(command, timeout_s=_LIMIT_S, env=self.device.env, log=log)
        if not finished.ok:
            raise FusebenchError(f"The script {finished.ending}: {log_tail(log, lines=1)}")
        return "recorded, reported and saved a timeline"

    def _script(self, layers: str) -> list[str]:
        self.end_worker()
        if self.device.cann and not self.device.cann.tool("msprof"):
            raise NotApplicable("msprof is not installed")
        # A copy, since a script's folder comes first on its import path.
        return [self._plain.python, str(shutil.copy(_MODEL, self.folder)), "{device}", layers]

    def command(self) -> str:
        name = "msprof" if self.device.cann else "command"
        profile_side(
            {"command": self._script("norm"), "config_dir": self.folder},
            self.folder / name,
            device=self.device.name,
            python=self._plain.python,
            workspace=None,
            env=self.device.env,
            profiling=Profiling(),
            log=self.folder / f"{name}.log",
            timeout_s=_LIMIT_S,
        )
        return self.read(name)

    def kernel(self, simulated: bool = False) -> str:
        assert self.device.cann
        command, chip = self._script("relu"), self.device.fingerprint["device_name"] if simulated else None
        if simulated and not (chip and (self.device.cann.home / "tools" / "simulator" / chip).is_dir()):
            raise NotApplicable(f"this toolkit has no simulator of {chip or 'the chip'}")
        folder = self.folder / ("simulator" if simulated else "msprof-op")
        folder.mkdir(mode=0o750)
        config = KernelConfig(
            name="self-test", command=command, cwd=str(folder), simulator=chip, timeout_s=_LIMIT_S
        )
        try:
            first = read_launches(launch(config, None if simulated else self.device, folder))[0]
        except FusebenchError:
            if not self.device.cann.tool("msopprof"):
                raise NotApplicable("it failed, and this toolkit has no msopprof") from None
            raise
        if not (first.pipes or first.instructions):
            raise FusebenchError(f"{first.name} has no counters. {' '.join(first.warnings)}")
        return f"read {first.name}"

    def ge_replay(self) -> str:
        self.end_worker()
        try:
            found = check_replay(self.device, self.folder / "ge", python=self._plain.python)
        except NoLibrary:
            raise NotApplicable(
                "ExecuteGraph_C.so is not built, or its folder is not on PYTHONPATH"
            ) from None
        write_json(self.folder / "ge" / "replay.json", found)
        return f"replayed a graph with fusion off and on, through revision {found['revision']}"
