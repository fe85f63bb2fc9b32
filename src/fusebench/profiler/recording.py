"""torch's profiler, or torch_npu's, around a block of this process's own code."""

import sys
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from fusebench.config.device import Profiling
from fusebench.errors import FusebenchError
from fusebench.worker.backends.npu import npu_profiler, parse_capture, plain_folder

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
        detailed, memory, api = mode == "timeline", mode == "memory", torch.profiler
        if self.kind == "npu":
            options = Profiling(shapes=detailed, stacks=detailed, memory=memory).model_dump()
            self._profile = npu_profiler(self._folder, options, stepped=False)
        else:
            activities = [api.ProfilerActivity.CPU] + [api.ProfilerActivity.CUDA] * (self.kind == "cuda")
            self._profile = api.profile(
                activities=activities, record_shapes=detailed, with_stack=detailed, profile_memory=memory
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
        """Return the folder of the capture, ready to be read."""
        if not self._written and self.kind == "npu":
            for capture in self._folder.glob("*_ascend_pt"):
                parse_capture(capture)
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
