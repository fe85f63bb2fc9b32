"""torch's profiler, or torch_npu's, around a block of this process's own code."""

import sys
import tempfile
import weakref
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from fusebench.errors import FusebenchError
from fusebench.worker.backends.npu import plain_folder

Mode = Literal["operator", "timeline", "memory"]


class Recording:
    """Stopping only ends the recording. Its files are written when they are first asked for."""

    def __init__(self, torch: Any, mode: Mode) -> None:
        self.torch = torch
        self.kind = _device_kind(torch)
        self.lost: str | None = None
        self._written = False
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)
        temporary = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fusebench-profiler-"))
        self._folder = self._cleanup.enter_context(plain_folder(Path(temporary)))
        options = {
            "record_shapes": mode == "timeline",
            "with_stack": mode == "timeline",
            "profile_memory": mode == "memory",
        }
        self._profile = self._npu_profile(options) if self.kind == "npu" else self._torch_profile(options)

    def _torch_profile(self, options: dict[str, bool]) -> Any:
        api = self.torch.profiler
        activities = [api.ProfilerActivity.CPU] + [api.ProfilerActivity.CUDA] * (self.kind == "cuda")
        return api.profile(activities=activities, **options)

    def _npu_profile(self, options: dict[str, bool]) -> Any:
        api = import_module("torch_npu.profiler")
        return api.profile(
            activities=[api.ProfilerActivity.CPU, api.ProfilerActivity.NPU],
            on_trace_ready=api.tensorboard_trace_handler(str(self._folder), "fusebench", analyse_flag=False),
            # Level0, the default, records neither operator types nor counters.
            experimental_config=api._ExperimentalConfig(
                profiler_level=api.ProfilerLevel.Level1, aic_metrics=api.AiCMetrics.PipeUtilization
            ),
            **options,
        )

    def _is_recording(self) -> bool:
        return bool(self.torch.autograd.profiler._is_profiler_enabled)

    def start(self) -> None:
        # Two at once crash the interpreter.
        if self._is_recording():
            raise FusebenchError("torch.profiler is already running. Stop it before starting a Profiler.")
        self.synchronize()
        self._profile.start()
        # As one step, the time before the first operator and after the last counts towards the bottleneck.
        self._step = self.range("ProfilerStep#0").__enter__()

    def synchronize(self) -> None:
        if self.kind != "cpu":
            getattr(self.torch, self.kind).synchronize()

    def range(self, name: str) -> Any:
        return self.torch.profiler.record_function(name)

    def end_step(self) -> None:
        self._step.__exit__(None, None, None)

    def stop(self) -> None:
        if self.kind != "npu" and not self._is_recording():
            self.lost = "The code ran torch.profiler itself, which ended this recording of its operators."
        else:
            self._profile.stop()

    def files(self) -> Path:
        """The folder of the capture, ready to be read."""
        if not self._written and self.kind == "npu":
            for capture in self._folder.glob("*_ascend_pt"):
                import_module("torch_npu.profiler.profiler").analyse(str(capture))
        elif not self._written:
            self._profile.export_chrome_trace(str(self._folder / "trace.json"))
        self._written, self._profile = True, None
        return self._folder

    def trace(self) -> Path | None:
        pattern = "**/trace_view.json" if self.kind == "npu" else "trace.json"
        return None if self.lost else next(self.files().glob(pattern), None)


def _device_kind(torch: Any) -> str:
    if "torch_npu" in sys.modules and torch.npu.is_available():
        return "npu"
    return "cuda" if torch.cuda.is_available() else "cpu"
