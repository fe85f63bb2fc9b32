"""Where a worker's code and data come from: it enters its side's checkout, and tells what it has read."""

import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import references, startup
from .fingerprint import stamp
from .protocol import SideSpec
from .startup import fusebench_checkout as checkouts
from .startup import fusebench_reads as reads

# The system's libraries are left to the device's fingerprint. The others change by themselves.
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_CACHES = ("/__pycache__/", "/torchinductor_", "/.triton/", "/.cache/fusebench/")


class Provenance:
    def __init__(self) -> None:
        self._start = Path.cwd()
        self.workspace: Path | None = None
        self._checkout: checkouts.Checkout | None = None
        self._scratch = ""
        self._journal: Path | None = None
        self._named: list[str] = []

    def enter(self, side: SideSpec) -> SideSpec:
        """Start noting what is read, and move into the side's checkout. Returns the side with its paths."""
        self._scratch = side["scratch"]
        self._start_journal()
        if side["workspace"]:
            self.workspace = Path(side["workspace"])
            self._checkout = checkouts.load(side["workspace"])
            references.import_from(self.workspace)
        if not side["in_process"]:
            return side
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [startup.FOLDER, os.environ.get("PYTHONPATH")])
        )
        if self.workspace and (checkout := self._checkout):
            checkout.install(reads.note)
            os.environ.update(environment_in(self.workspace, os.environ))
            side = side.copy()
            side["params"], side["settings"] = self._redirected([side["params"], side["settings"]])
            if (folder := checkout.name_of(".")) is not None:
                Path(checkout.root, folder).mkdir(parents=True, exist_ok=True)
                os.chdir(Path(checkout.root, folder))
                os.environ["PWD"] = str(Path.cwd())
        self._named = list(texts_in([side["params"], side["settings"].get("model")]))
        return side

    def _start_journal(self) -> None:
        Path(self._scratch).mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix="journal-", dir=self._scratch)
        os.close(descriptor)
        self._journal, os.environ[reads.VARIABLE] = Path(name), name
        reads.start()

    def _redirected(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redirected(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._redirected, value))
        if not (isinstance(value, str) and self._checkout):
            return value
        # From the checkout, such a path would lead somewhere else.
        leaves_it = self._checkout.name_of(".") is None or self._checkout.name_of(value) is None
        if "/" in value and os.path.exists(value) and leaves_it:  # noqa: PTH110 (any text may be asked about)
            value = os.path.join(self._start, value)  # noqa: PTH118 (keeps a slash at the end)
        return self._checkout.redirected(value)

    def stop_noting(self) -> None:
        """Take the journal's cost off the steps that follow."""
        if reads.VARIABLE in os.environ and not self._checkout and "PYTHONPATH" in os.environ:
            entries = [
                entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != startup.FOLDER
            ]
            os.environ.update({"PYTHONPATH": os.pathsep.join(entries)} if entries else {})
        reads.stop()

    def software(self, programs: Iterable[Path]) -> dict[str, str | None]:
        """Return a stamp for all that the side has read outside its checkout, and for the installed packages.

        A path that it gave from the directory in which the run started stays relative.
        """
        reads.note_loaded()
        named = [text for text in self._named if any(map(str.isalnum, text)) and os.path.exists(text)]  # noqa: PTH110
        entries = [(reads.OPENED, str(Path.cwd()), path) for path in (*named, *map(str, programs))]
        # An address is no file, and may hold a password.
        entries += [entry for entry in self._entries() if "://" not in entry[2]]
        written = {Path(cwd, path).resolve() for how, cwd, path in entries if how == reads.WRITTEN}
        written |= {folder for path in written for folder in path.parents}
        found = {*site.getsitepackages(), site.getusersitepackages()}
        for how, cwd, path in entries:
            if how != reads.NAMESAKE and (library := _library_of(path)):
                found.add(library)
            elif (real := Path(cwd, path).resolve()) not in written and self._is_input(str(real)):
                as_given = cwd == str(self._start) or (not cwd and not self._in_workspace(path))
                found.add(path if as_given else str(real))
        return {path: stamp(self._start / path) for path in found}

    def _entries(self) -> list[tuple[str, str, str]]:
        fields = os.fsdecode(self._journal.read_bytes()).split("\0") if self._journal else []
        return list(zip(fields[::3], fields[1::3], fields[2::3], strict=False))

    def _in_workspace(self, path: str) -> bool:
        return bool(
            self.workspace and path.startswith((f"{self.workspace}/", f"{self.workspace.resolve()}/"))
        )

    def _is_input(self, path: str) -> bool:
        ours = (
            os.path.realpath(self._scratch) + "/",
            sysconfig.get_path("stdlib") + "/",
            sys.base_prefix + "/lib/",
        )
        if path.startswith((*_SYSTEM, *ours)) or self._in_workspace(path + "/"):
            return False
        is_foreign = self._checkout and self._checkout.name_of(path) in self._checkout.foreign
        return not (is_foreign or any(cache in path for cache in _CACHES))


def environment_in(workspace: Path | None, env: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to `env`, so that a side's programs use its checkout and note what they read."""
    checkout = checkouts.load(workspace)
    added = checkout.redirected_variables(env) | {checkouts.VARIABLE: str(workspace)} if checkout else {}
    hooks = [startup.FOLDER] if checkout or reads.VARIABLE in env else []
    if hooks or workspace:
        inherited = {**env, **added}.get("PYTHONPATH", "").split(os.pathsep)
        entries = dict.fromkeys([*hooks, str(workspace or ""), *inherited])
        added["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    return added


def _library_of(path: str) -> str | None:
    folders = (f"/{name}/" for name in checkouts.LIBRARY_FOLDERS)
    return next((path[: path.index(name)] + name[:-1] for name in folders if name in path), None)


def texts_in(value: object) -> Iterator[str]:
    """Yield every text in some plain data."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str):
        yield value
