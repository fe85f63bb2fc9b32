"""Any program as a workload. One step is one run of it, from its start to its exit."""

from __future__ import annotations

import glob
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...worker.children import watched_children
from ...worker.errors import WorkloadError
from ...worker.invocation import Invocation, fill, prepare
from ...worker.readings import PEAK_MEMORY
from ...worker.workloads.base import Request, Workload
from . import results
from .output import read_output
from .printed import Printed, unnamed_files

_ABOVE_OURS = 1.05
# Sampling its processes' memory competes with the command for the cores.
_SAMPLE_EVERY_S = 0.1
_SAMPLING_SHARE = 0.005


class _Written:
    """Finds the files that one run wrote, so that an earlier run's are never read. It deletes nothing."""

    def __init__(self, template: str, launch: Invocation) -> None:
        self._shown = launch.cwd / fill(template, launch.values)
        values = {name: glob.escape(value) for name, value in launch.values.items()}
        pattern = fill(template.replace("[", "[[]"), values)
        self._pattern = str(Path(glob.escape(str(launch.cwd))) / pattern)
        self._before = self._stamps()
        self._contents: dict[Path, tuple[int, int]] = {}
        # A rewrite within one tick of the file system's clock would go unseen.
        for changed_ns, _, _ in self._before.values():
            tick_s = 0.02 if changed_ns % 1_000_000_000 else 2.0
            time.sleep(min(tick_s, max(0.0, changed_ns / 1e9 + tick_s - time.time())))

    def _stamps(self) -> dict[Path, tuple[int, int, int]]:
        paths = (Path(path) for path in sorted(glob.glob(self._pattern, recursive=True)))  # noqa: PTH207
        stats = {path: path.stat() for path in paths if path.is_file()}
        return {path: (stat.st_ctime_ns, stat.st_ino, stat.st_size) for path, stat in stats.items()}

    def files(self, role: str) -> list[Path]:
        now = self._stamps()
        written = [path for path, stamp in now.items() if self._before.get(path) != stamp]
        if not written:
            stale = " What is there is left from before." if now else ""
            raise WorkloadError(f"The command did not write its {role}, {self._shown}.{stale}")
        return written

    def remember_contents(self) -> None:
        for path, (_, _, size) in self._before.items():
            if size <= results.MAX_TEXT_BYTES:
                self._contents[path] = size, zlib.crc32(path.read_bytes())

    def new_text(self, path: Path) -> str:
        """Read all of a file, or only its end if the run appended to it."""
        size, checksum = self._contents.get(path, (0, 0))
        with path.open("rb") as file:
            old, following = file.read(size), file.read(1)
        # 0.52 written over 0.5 begins with the old text too.
        same_number = re.fullmatch(rb"\d[\d.,eE]|[.,]\d", old[-1:] + following)
        appended = zlib.crc32(old) == checksum and following and not same_number
        return results.read_text(path, size if appended else 0)


class _Program:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._params = request.params
        self._python: str = request.settings.get("python") or sys.executable
        self._has_run = False
        self.last_s = 0.0
        self.peak_bytes: int | None = None

    @contextmanager
    def _launch(self) -> Iterator[tuple[Invocation, Printed]]:
        request = self._request
        request.scratch.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="command-", dir=request.scratch) as name,
            unnamed_files(Path(name)) as printed,
        ):
            folder = Path(name).absolute()
            (folder / "output").mkdir()
            launch = prepare(
                self._params,
                device=request.device,
                python=self._python,
                workspace=request.workspace,
                output=folder / "output",
                env=os.environ,
                ranks=request.settings.get("ranks"),
            )
            yield launch, printed

    def _run(self, launch: Invocation, printed: Printed) -> float:
        env = {**os.environ, **launch.env}
        with (
            printed.stdout.open("wb") as stdout,
            printed.stderr.open("wb") as stderr,
            printed.limited() as watched,
            watched_children(_SAMPLE_EVERY_S, _SAMPLING_SHARE) as together,
        ):
            start = time.perf_counter()
            try:
                program = subprocess.Popen(
                    launch.command,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=launch.cwd,
                    env=env,
                )
            except OSError as error:
                raise WorkloadError(
                    f"Cannot start {launch.command[0]} in {launch.cwd}: {error.strerror}."
                ) from None
            watched.append(program)
            status, largest_bytes = _wait(program)
            wall_s = time.perf_counter() - start
        self.peak_bytes = largest_bytes and max(largest_bytes, together.peak_bytes)
        if status or not self._has_run:
            print(f"{launch.cwd}$ {shlex.join(launch.command)}\n{printed.tail(200)}", flush=True)
        self._has_run = True
        if status:
            ending = f"exited with status {status}"
            if status < 0:
                ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            raise WorkloadError(f"{Path(launch.command[0]).name} {ending}.\n{printed.tail(5)}".strip())
        return wall_s

    def files(self) -> list[Path]:
        with self._launch() as (launch, _):
            return launch.files()

    def step(self) -> None:
        metric = self._params["metric"]
        with self._launch() as (launch, printed):
            written = _Written(metric["file"], launch) if metric and metric["file"] else None
            if written:
                written.remember_contents()
            wall_s = self._run(launch, printed)
            self.last_s = _reported_s(metric, written, printed) if metric else wall_s

    def output(self) -> object:
        template, dtype = self._params["output"], self._params["output_dtype"]
        if template is None:
            self.step()
            return None
        with self._launch() as (launch, printed):
            written = None if template == "stdout" else _Written(template, launch)
            self._run(launch, printed)
            files = written.files("output") if written else [printed.stdout]
            if not any(path.stat().st_size for path in files):
                raise WorkloadError(
                    f"The command's output, {template}, is empty: there is nothing to compare."
                )
            # A single file's name may hold the time of the run, so it is no part of the result.
            top = os.path.commonpath(files)
            outputs = {os.path.relpath(path, top): read_output(path, dtype) for path in files}
            return outputs["."] if len(files) == 1 else outputs


def _wait(program: subprocess.Popen[bytes]) -> tuple[int, int | None]:
    """Wait for a program, and return its exit status and the peak memory of its largest process."""
    try:
        _, status, usage = os.wait4(program.pid, 0)
    except ChildProcessError:
        # Killing it for printing too much has also collected it.
        return program.wait(), None
    program.returncode = os.waitstatus_to_exitcode(status)
    # Linux starts a child's peak at its parent's, so a smaller one cannot be seen.
    known = usage.ru_maxrss > _ABOVE_OURS * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return program.returncode, usage.ru_maxrss * 1024 if known else None


def _reported_s(metric: dict[str, Any], written: _Written | None, printed: Printed) -> float:
    if written:
        files = written.files("metric")
        if len(files) > 1:
            names = ", ".join(path.name for path in files[:5])
            raise WorkloadError(f"metric.file matches {len(files)} new files ({names}). Narrow it to one.")
        where, texts = files[0].name, [written.new_text(files[0])]
    else:
        where, texts = (
            "what it printed",
            [results.read_text(path, name="What it printed") for path in printed],
        )
    for text in texts:
        if values := results.metric_values(text, metric):
            return results.metric_seconds(values, metric)
    wanted = f"the key '{metric['key']}'" if metric["key"] else f"the pattern '{metric['pattern']}'"
    keys = [key for text in texts for key in results.json_keys(text)] if metric["key"] else []
    seen = f"Its keys: {', '.join(keys[:20])}." if keys else f"It ends: {''.join(texts).strip()[-300:]!r}"
    raise WorkloadError(f"The command finished, but {wanted} is not in {where}. {seen}")


def _notes(params: Mapping[str, Any]) -> list[str]:
    metric = params["metric"]
    notes = ["A step is one whole run of the command, by wall time, its start-up included."]
    if metric:
        source = metric["key"] or metric["pattern"]
        notes = [f"A step's time is what the command itself reports ({source}), not its wall time."]
        if metric["unit"] == "per_s":
            notes.append("Its rate is shown as the time for one item: a rate 25% higher is a gain of 20%.")
    return notes


def build(request: Request) -> Workload:
    program = _Program(request)
    return Workload(
        new_stepper=lambda: program.step,
        probe=program.output,
        # Wall time too: making the run's folder and reading its files are no part of the step.
        reported_s=lambda: program.last_s,
        metrics=lambda: {PEAK_MEMORY: program.peak_bytes} if program.peak_bytes else {},
        has_output=request.params["output"] is not None,
        can_profile=False,
        files=program.files(),
        notes=_notes(request.params),
    )
