"""Collecting leaves raw files that only `analyse` turns into tables, by replaying a real capture's."""

import json
import multiprocessing
import os
import re
import shutil
import time
from pathlib import Path

from .._log import log
from .._placement import state
from .options import ProfilerActivity, _ExperimentalConfig, check

_REPLAYS = {"db": "db-level1-2rank", "Level0": "text-level0-2rank"}
_PROCESSES = 1
_active = []


def note_fused_call():
    for profiler in _active:
        profiler.fused_calls[-1] += 1


def _checked_path(path):
    check(isinstance(path, str) and not Path(path).is_symlink(), "path")
    if not re.fullmatch(r"[./_\-\s~0-9a-zA-Z\u4e00-\u9fa5]+", os.path.realpath(path)):
        raise RuntimeError(f"Invalid input path: {path}")
    return Path(path)


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
    check(isinstance(analyse_flag, bool) and async_mode is False, "analyse_flag")
    folder = _checked_path(dir_name)

    def handler(profiler):
        capture = folder / f"{worker_name or 'host'}_{os.getpid()}_{time.time_ns() // 100}_ascend_pt"
        raw = ["FRAMEWORK/torch.op_range", "PROF_000001_20260101000000000_ABC/host/start_info"]
        if profiler.on_device and os.environ.get("STANDIN_FAULT") != "no_device_data":
            raw.append(f"PROF_000001_20260101000000000_ABC/device_{state['index'] or 0}/data/stars_soc.data")
        for name in raw:
            (capture / name).parent.mkdir(parents=True, exist_ok=True)
            (capture / name).write_bytes(b"\0")
        (capture / "profiler_info.json").write_text(json.dumps({"config": profiler.config}))
        if analyse_flag:
            analyse(str(capture))

    return handler


class profile:
    def __init__(
        self,
        *,
        activities=None,
        schedule=None,
        on_trace_ready=None,
        record_shapes=False,
        profile_memory=False,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=None,
    ):
        activities = list(activities or ProfilerActivity)
        flags = {"record_shapes": record_shapes, "profile_memory": profile_memory, "with_stack": with_stack}
        flags |= {"with_flops": with_flops, "with_modules": with_modules}
        check(all(isinstance(activity, ProfilerActivity) for activity in activities), "activities")
        check(all(isinstance(flag, bool) for flag in flags.values()), "flag")
        check(callable(on_trace_ready), "on_trace_ready")
        self.schedule = schedule.info if schedule else {}
        self.on_device = ProfilerActivity.NPU in activities
        self.on_trace_ready = on_trace_ready
        self.fused_calls = [0]
        self.config = {
            "common_config": {"activities": list(map(str, activities)), "schedule": self.schedule, **flags},
            "experimental_config": (experimental_config or _ExperimentalConfig()).info,
        }

    def start(self):
        if _active:
            raise RuntimeError("Profiler is already enabled on this thread")
        _active.append(self)

    def step(self):
        if state["queued"]:
            raise RuntimeError("the step ends while its kernels are still queued")
        self.fused_calls.append(0)

    def stop(self):
        _active.remove(self)
        steps = len(self.fused_calls) - 1
        if self.schedule:
            cycle = sum(self.schedule[part] for part in ("wait", "warmup", "active"))
            whole = self.schedule["skip_first"] + cycle
            if steps < whole or (steps == whole and self.schedule["repeat"] != 1):
                raise RuntimeError(f"Incorrect schedule: stopped after {steps} steps of {self.schedule}")
        log("profile", config=self.config, fused_calls=self.fused_calls[:-1])
        self.on_trace_ready(self)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, exe_type, exe_val, exc_tb):
        _active.remove(self) if exe_type else self.stop()


def analyse(profiler_path, max_process_number=_PROCESSES, export_type=None):
    """Like the real one, it raises nothing when parsing fails."""
    folder = _checked_path(profiler_path)
    check(not multiprocessing.current_process().daemon, "process: a daemon cannot parse")
    for raw in [*folder.glob("FRAMEWORK"), *folder.glob("*/FRAMEWORK")]:
        capture, output = raw.parent, raw.parent / "ASCEND_PROFILER_OUTPUT"
        tried = (capture / "logs").exists()
        (capture / "logs").mkdir(exist_ok=True)
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        fault = os.environ.get("STANDIN_FAULT")
        failed = fault == "parse_fails" or (fault == "parse_fails_once" and not tried)
        log("analyse", failed=failed)
        if not failed and any(capture.glob("PROF_*/device_*")):
            info = json.loads((capture / "profiler_info.json").read_text())["config"]["experimental_config"]
            name = _REPLAYS.get(info["_export_type"][0]) or _REPLAYS.get(info["_profiler_level"])
            replay = Path(os.environ["STANDIN_CORPUS"], "torch_npu", name or "text-level1-2rank")
            for file in (replay / "rank0_ascend_pt" / output.name).iterdir():
                shutil.copyfile(file, output / file.name)
        (output / "analyse.done").touch()
