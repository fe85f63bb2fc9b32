"""Getting a model by running its program in this process, up to the model's first call."""

import builtins
import io
import os
import runpy
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import WorkloadError
from .hooks import Function, Hooks
from .intercepting import Call, Interceptor


class _Found(BaseException):
    """Ends the program. It is no Exception, so that the program's own handlers let it through."""


def take_model(arguments: Sequence[str], cwd: str, class_name: str, number: int, scratch: Path) -> Any:
    """Return the `number`th model of that class which the program calls, or the pipeline that calls it."""
    seen: list[weakref.ref[Any]] = []
    found: list[Any] = []

    def stop_at_the_model(call: Call) -> AbstractContextManager[object]:
        model = call.owner
        if type(model).__name__ == class_name and not any(known() is model for known in seen):
            seen.append(weakref.ref(model))
            if len(seen) == number:
                found.append(call.pipeline[0].owner if call.pipeline else model)
        if found:
            raise _Found
        return nullcontext()

    os.chdir(cwd)
    interceptor = Interceptor(stop_at_the_model)
    try:
        # What it prints may be as private as its inputs, and a worker's log is uploaded.
        nowhere = Path(os.devnull).open("w")  # noqa: SIM115  The program's loggers keep it.
        with redirect_stdout(nowhere), redirect_stderr(nowhere), _files_spared(scratch):
            _run(arguments)
    except BaseException as error:
        if not found and not isinstance(error, SystemExit):
            raise
    finally:
        interceptor.close()
    if not found:
        raise WorkloadError(
            f"the program ended after it had called {len(seen)} {class_name}, and not {number}"
        )
    return found[0]


def _run(arguments: Sequence[str]) -> None:
    first, *rest = arguments
    if first == "-m":
        sys.argv, sys.path[:0] = rest, [str(Path.cwd())]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [str(Path.cwd())]
        exec(compile(rest[0], "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = list(arguments), [str(Path(first).resolve().parent)]
        runpy.run_path(str(Path(first).absolute()), run_name="__main__")


@contextmanager
def _files_spared(scratch: Path) -> Iterator[None]:
    """Send writes to existing files to copies, and let nothing delete, move or replace those files.

    A program that is cut short would not write them again, or would leave them half written.
    """
    copies: dict[Path, str] = {}
    began_s = time.time()

    def unless_old(places: int, plain: Function) -> Function:
        def spare(*args: Any, **kwargs: Any) -> Any:
            for path in args[:places]:
                with suppress(OSError):
                    if os.lstat(path, dir_fd=kwargs.get("dir_fd")).st_mtime < began_s:
                        return None
            return plain(*args, **kwargs)

        return spare

    def around(plain: Function) -> Function:
        def open_spared(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(file, str | os.PathLike):
                path = Path(os.fsdecode(file)).resolve()
                if path not in copies and set(mode) & set("wa+") and path.is_file():
                    descriptor, copy = tempfile.mkstemp(dir=scratch)
                    with (
                        plain(descriptor, "wb") as target,
                        plain(os.devnull if "w" in mode else path, "rb") as old,
                    ):
                        shutil.copyfileobj(old, target)
                    copies[path] = copy
                file = copies.get(path, file)
            return plain(file, mode, *args, **kwargs)

        return open_spared

    hooks = Hooks()
    for module in (builtins, io):
        hooks.wrap(module, "open", around)
    for name, places in {"remove": 1, "unlink": 1, "rmdir": 1, "rename": 2, "replace": 2}.items():
        hooks.wrap(os, name, partial(unless_old, places))
    try:
        yield
    finally:
        hooks.remove()
