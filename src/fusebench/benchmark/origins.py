"""Which commit a side's code came from, and the proof that it ran that commit's files and no other's."""

import glob
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fusebench import runs
from fusebench.benchmark.bench import Bench
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.result import BenchmarkResult
from fusebench.sources.file_watch import watching_files
from fusebench.sources.working_tree import commit_at
from fusebench.worker.fingerprint import stamp
from fusebench.worker.startup import fusebench_checkout as checkouts

if TYPE_CHECKING:
    from fusebench.benchmark.inspection import Inspection

logger = logging.getLogger(__name__)


def record_commit(bench: Bench, reference: "Inspection") -> None:
    """Without a source, record the commit of the repository in which the user's factory or command lies."""
    if bench.config.source or runs.load_result(bench.run_dir, BenchmarkResult).source:
        return
    side = reference.side
    where = (side.settings.get("factory") or "").rpartition(":")[0]
    module = tuple(f"/{where.replace('.', '/')}{end}" for end in (".py", "/__init__.py"))
    places = (
        [where] if where.endswith(".py") else [path for path in reference.software if path.endswith(module)]
    )
    place = next(iter(places), side.launcher.start_folder(side.params))
    if place and (record := commit_at(Path(place))):
        with runs.edit_result(bench.run_dir, BenchmarkResult) as result:
            result.source = record | {"variants": {}}


@contextmanager
def own_files_only(bench: Bench, side: Side, reference: "Inspection | None") -> Iterator[None]:
    """Watch a side while it runs in the block. Raise SideFault if it did not run its own revision."""
    checkout = checkouts.load(side.workspace)
    if not (checkout and bench.config.source):
        yield
        return
    foreign = _foreign_files(checkout, side)
    changed = reference is not None and reference.side.tree != side.tree
    files = _files_of(Path(checkout.root)) if changed else []
    patched = _forms_of_patched_files(side, files, is_built=bool(bench.config.source.build))
    with watching_files(foreign) as forbidden, watching_files(patched or files) as wanted:
        yield
        for path in forbidden.opened():
            raise SideFault(side.name, foreign[path], verdict="not_applied")
        if not forbidden.is_complete:
            logger.warning(
                "%s: only what Python opens is checked. Raise the limits in fs.inotify.", side.name
            )
        if changed and wanted.is_complete and not wanted.opened():
            reason = (
                "The patches apply, but the workload imports none of the files that they change"
                if patched
                else "It opened no file of its checkout, so both sides ran the same code. Name the code "
                "by its place in the repository, and build compiled programs with source.build"
            )
            raise SideFault(side.name, reason, verdict="not_applied")


def _foreign_files(checkout: checkouts.Checkout, side: Side) -> dict[Path, str]:
    """Map each file of the working tree that the side must not open to the reason."""
    top = Path(checkout.working_tree or "")
    reasons = {
        top / name: f"It opened {top / name}, which was not built from its own {checkout.unbuilt}. "
        "Set source.build, and name the file by its place in the checkout"
        for name in checkout.products
    }
    # A variant's functions are part of the config, which is always the current one.
    references = filter(None, (entry.get("function") for entry in side.optimizations))
    functions = {Path(reference.rpartition(":")[0]).resolve() for reference in references}
    for path in {top / name for name in checkout.foreign} - functions:
        # Python reads a module's bytecode, and only looks at the time of its source.
        cached = (
            path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc") if path.suffix == ".py" else ()
        )
        reason = (
            f"It opened {path} of the working tree, which is not as in its own revision. "
            "Name the file by a relative path, or in params or env"
        )
        reasons |= dict.fromkeys([path, *cached], reason)
    return reasons


def _forms_of_patched_files(side: Side, files: list[Path], is_built: bool) -> list[Path]:
    """Find the patched files among `files`, with their bytecode and a build's copies of them.

    The list is empty where patches can work unseen: by deleting a file, or through a compiler.
    """
    patched = {(side.workspace or Path()).resolve() / name for name in side.patched}
    if (
        side.variant.ref
        or not patched <= set(files)
        or (is_built and any(path.suffix != ".py" for path in patched))
    ):
        return []
    places = {(None if is_built else path.parent, path.name.partition(".")[0]) for path in patched}

    def place_of(path: Path) -> tuple[Path | None, str]:
        folder = path.parent.parent if path.parent.name == "__pycache__" else path.parent
        return None if is_built else folder, path.name.partition(".")[0]

    return [path for path in files if place_of(path) in places]


def _files_of(root: Path) -> list[Path]:
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return [path for path in paths if not path.is_symlink()]


def refuse_shared_copies(reference: "Inspection", actual: "Inspection") -> None:
    """Raise SideFault if both sides read the same copy of a file that differs between their revisions."""
    ours, theirs = reference.side.workspace, actual.side.workspace
    if not (ours and theirs) or reference.side.tree == actual.side.tree:
        return
    shared: dict[str, list[str]] = {}
    for path in reference.software.keys() & actual.software.keys():
        shared.setdefault(Path(path).name, []).append(path)
    names = {
        path.relative_to(root) for root in (ours, theirs) for path in _files_of(root) if path.name in shared
    }
    for name in sorted(names):
        versions = {stamp(root / name) for root in (ours, theirs)}
        for path in shared[name.name] if len(versions - {None}) == 2 else ():
            if actual.software[path] in versions and Path(path).stat().st_size:
                raise SideFault(
                    actual.side.name,
                    f"{name} differs between the sides, but both took it from {path}. Remove that copy, "
                    "or have the workload use the one in its checkout",
                    verdict="not_applied",
                )
