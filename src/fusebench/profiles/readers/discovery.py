"""Finding the captures below a path, and which file plays which role in each."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from fusebench.errors import InputError, suggest
from fusebench.files import read_json
from fusebench.profiles.readers import archives
from fusebench.profiles.readers.ascend_text import role_by_header
from fusebench.profiles.readers.signatures import FOREIGN_SUFFIXES, describe_other_format
from fusebench.profiles.readers.trace import rank_in
from fusebench.profiles.readers.trace_events import open_trace
from fusebench.render.units import plural

MAX_FOLDERS = 100_000
OWN_TRACE = "perfetto.json"
LOOKED_FOR = (
    "ASCEND_PROFILER_OUTPUT and PROF_* folders; kernel_details.csv, op_summary*.csv, op_statistic*.csv, "
    "step_trace_time.csv; ascend_pytorch_profiler*.db, msprof_*.db, analysis.db; traces (*.json, *.json.gz); "
    "a .zip or .tar.gz of these"
)
_STAMP = r"(_slice_\d+|_\d+)*"
_ROLES = {
    "kernels": rf"(kernel_details|op_summary){_STAMP}\.csv",
    "statistics": rf"op_statistic{_STAMP}\.csv",
    "task_times": rf"task_time{_STAMP}\.csv",
    "step_trace": r"step_trace_time\.csv",
    "operators": r"operator_details\.csv",
    "api": rf"api_statistic{_STAMP}\.csv",
    "memory": rf"memory_record{_STAMP}\.csv",
    "allocations": rf"operator_memory{_STAMP}\.csv",
    "communication": r"communication\.json",
    "matrix": r"communication_matrix\.json",
    "trace": rf"(trace_view|msprof{_STAMP})\.json(\.gz)?",
    "database": rf"(ascend_pytorch_profiler|msprof){_STAMP}\.db",
    "analysis": r"analysis\.db",
}
_SUMMARY_ROLES = ("analysis", "communication", "matrix")
_OUTPUT_FOLDERS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_NEVER_SEARCHED = ("__MACOSX", "__pycache__", "node_modules", "site-packages")
_HEAD_BYTES = 1 << 16
_FILES_EXPLAINED = 200


class Capture(Struct):
    """What one process left of one profiling session."""

    path: Path
    files: dict[str, list[Path]]
    rank: int | None = None
    device_id: int | None = None
    info: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    unpacked: archives.UnpackedArchive | None = None
    """Keeps the files of a packed capture on disk."""

    def shown(self, text: object) -> str:
        """Return a path or a message, as the user should see it."""
        return self.unpacked.shown(text) if self.unpacked else str(text)

    def refusal(self, error: object) -> str:
        """Word an error for the user, with any damage to the archive that the capture came in."""
        return self.unpacked.refusal(error) if self.unpacked else str(error)


def find_captures(path: Path, choice: str | None = None, key: str = "capture") -> list[Capture]:
    """Find the ranks of the one session below `path`. Of several sessions, `choice` must name one."""
    if not path.exists():
        hint = (
            suggest(path.name, (near.name for near in path.parent.iterdir())) if path.parent.is_dir() else ""
        )
        raise InputError(f"{path}: does not exist." + (f" {hint}" if hint.startswith("Did") else ""))
    if archives.is_archive(path):
        return _packed_captures(path, choice, key)
    found = _captures_below(path) if path.is_dir() else [_single_file(path)]
    if found:
        return _choose(found, path, choice, key)
    files = _files_below(path)
    packed = [file for file in files if file.name.lower().endswith(archives.SUFFIXES)]
    if len(packed) == 1:
        return find_captures(packed[0], choice, key)
    if packed:
        listed = ", ".join(str(file.relative_to(path)) for file in packed[:10])
        raise InputError(
            f"{path}: holds no profile, but {len(packed)} archives ({listed}). Give the path of one. "
            "If they are the ranks of one run, unpack them side by side."
        )
    raise InputError(_why_nothing(path, files))


def _captures_below(folder: Path) -> list[Capture]:
    if found := list(_search(folder)):
        return found
    tables = [file for file in sorted(folder.glob("*.[cC][sS][vV]"))[:100] if file.is_file()]
    return [Capture(file, {role: [file]}) for file in tables if (role := role_by_header(file))]


def _packed_captures(path: Path, choice: str | None, key: str) -> list[Capture]:
    unpacked = archives.UnpackedArchive(path)
    folder = unpacked.folder
    try:
        # Tables under other names are looked for only at the top, which may be the folder that was packed.
        while not (found := _captures_below(folder)):
            inside = [entry for entry in folder.iterdir() if _is_searched(entry.name)]
            if len(inside) == 1 and inside[0].is_dir():
                folder = inside[0]
                continue
            nested = [
                f"{name} is an archive within the archive: unpack the outer one."
                for name in unpacked.nested_archives
            ]
            raise InputError(_why_nothing(unpacked.folder, _files_below(folder), unpacked.gaps + nested[:3]))
        chosen = _choose(found, unpacked.folder, choice, key)
    except InputError as error:
        raise InputError(unpacked.refusal(error)) from None
    for capture in chosen:
        capture.unpacked = unpacked
        capture.gaps += unpacked.gaps
    return chosen


def _is_searched(name: str) -> bool:
    return name[0] != "." and name not in _NEVER_SEARCHED


def _walk(root: Path, follow_links: bool = False) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk the searched folders in order of name. The caller may clear a list of subfolders to skip them."""
    for place, folders, files in os.walk(root, followlinks=follow_links):
        if len(Path(place).parts) - len(root.parts) > archives.MAX_DEPTH:
            raise InputError(
                f"{root}: its folders are nested over {archives.MAX_DEPTH} deep. Give one nearer the profile."
            )
        folders[:] = sorted(filter(_is_searched, folders))
        yield Path(place), folders, files


def _files_below(root: Path) -> list[Path]:
    found: list[Path] = []
    for place, _, names in _walk(root):
        found += [
            path for name in sorted(names) if _is_searched(name) and (path := Path(place, name)).is_file()
        ]
        if len(found) > _FILES_EXPLAINED:
            break
    return found[:_FILES_EXPLAINED]


def _why_nothing(root: Path, files: Sequence[Path], known: Sequence[str] = ()) -> str:
    causes = list(known)
    if not os.access(root, os.R_OK | os.X_OK):
        causes.append("The folder may not be read.")
    for file in files:
        name = file.relative_to(root)
        if "OPPROF_" in str(name):
            causes.append("It holds the output of msprof op, which is read only when unpacked.")
        elif file.name.lower().endswith((".csv", ".json", ".json.gz", *FOREIGN_SUFFIXES)):
            if cause := describe_other_format(file, reads_gzip=file.name.lower().endswith(".json.gz")):
                causes.append(f"{name} {cause}")
            elif file.suffix.lower() == ".csv" and file.parent != root and role_by_header(file):
                causes.append(f"{name} is a profiler's table under another name. Give its own path.")
    told = "".join(f" {cause}" for cause in list(dict.fromkeys(causes))[:3])
    return f"{root}: no profile here or below.{told} Looked for {LOOKED_FOR}."


def _choose(found: Sequence[Capture], path: Path, choice: str | None, key: str) -> list[Capture]:
    sessions = _sessions(found)
    if choice is not None and choice.isdecimal() and len(choice) < 5 and 1 <= int(choice) <= len(sessions):
        return sessions[int(choice) - 1]
    named = [capture for capture in found if choice is None or choice in _relative(capture, path)]
    if named and len(chosen := _sessions(named)) == 1:
        return chosen[0]
    lines = [
        f"  {number}  {_relative(ranks[0], path)}"
        + (f" and {plural(len(ranks) - 1, 'more rank')}" * (len(ranks) > 1))
        for number, ranks in enumerate(sessions[:50], 1)
    ]
    asked = "" if choice is None else f", and '{choice}' does not name exactly one"
    raise InputError(
        f"{path}: holds {plural(len(sessions), 'capture')}{asked}. Give the path of one, or its number "
        f"or a part of its name with {key} (--{key.replace('_', '-')}):\n" + "\n".join(lines)
    )


def _relative(capture: Capture, root: Path) -> str:
    below = root in capture.path.parents
    return str(capture.path.relative_to(root)) if below else capture.path.name


def _sessions(captures: Sequence[Capture]) -> list[list[Capture]]:
    """Group captures into profiling sessions.

    Captures are the ranks of one session if each is known to be a different rank or device.
    """
    identities = [(capture.rank, capture.device_id) for capture in captures]
    if len(set(identities)) == len(captures) and (None, None) not in identities:
        return [sorted(captures, key=lambda capture: (capture.rank or 0, capture.device_id or 0))]
    sessions: dict[object, list[Capture]] = defaultdict(list)
    repeats: dict[object, int] = defaultdict(int)
    # Names end in the time of capture, and start with a process id that stays the same.
    for capture, identity in zip(captures, identities, strict=True):
        repeats[capture.path.parent, identity] += 1
        key = capture.path.parent, repeats[capture.path.parent, identity]
        sessions[capture.path if identity == (None, None) else key].append(capture)
    return list(sessions.values())


def _search(root: Path) -> Iterator[Capture]:
    seen = set()
    for folder, folders, files in _walk(root, follow_links=True):
        if (real := folder.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise InputError(f"{root}: has more than {MAX_FOLDERS:,} folders. Give one nearer the profile.")
        if capture := _vendor_capture(folder, folders):
            folders.clear()
            yield capture
        else:
            yield from _loose_captures(folder, sorted(files))


def _vendor_capture(folder: Path, folders: Sequence[str]) -> Capture | None:
    if folder.name in _OUTPUT_FOLDERS:
        return _capture(folder.parent, [folder])
    if _OUTPUT_FOLDERS[0] in folders or "FRAMEWORK" in folders:
        capture = _capture(folder, [folder / _OUTPUT_FOLDERS[0]])
        inner = [_msprof_capture(folder / name) for name in folders if name.startswith("PROF_")]
        if not capture.files and len(inner) == 1 and inner[0].files:
            capture.files = inner[0].files
            capture.notes.append("torch_npu's own export is missing, so only msprof's part of it was read.")
        return capture
    raw = folder.name.startswith("PROF_") and any(re.fullmatch(r"host|device_\d+", name) for name in folders)
    return _msprof_capture(folder) if raw or _OUTPUT_FOLDERS[1] in folders else _old_device(folder, folders)


def _msprof_capture(folder: Path) -> Capture:
    devices = sorted(path for path in folder.glob("device_*") if re.fullmatch(r"device_\d+", path.name))
    places = [folder, folder / _OUTPUT_FOLDERS[1]]
    if not places[1].is_dir():
        places += [device / part for device in devices for part in ("summary", "timeline")]
    capture = _capture(folder, places)
    capture.device_id = int(devices[0].name[7:]) if len(devices) == 1 else None
    return capture


def _old_device(folder: Path, folders: Sequence[str]) -> Capture | None:
    if not re.fullmatch(r"device_\d+", folder.name) or not {"summary", "timeline"} & set(folders):
        return None
    capture = _capture(folder, [folder / "summary", folder / "timeline"])
    capture.device_id = int(folder.name[7:])
    return capture


def _role(name: str) -> str | None:
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, name, re.IGNORECASE)), None)


def _capture(root: Path, places: Sequence[Path]) -> Capture:
    capture = Capture(root, {})
    by_role = defaultdict(list)
    for place in filter(Path.is_dir, places):
        for path in sorted(place.iterdir()):
            if (role := _role(path.name)) and path.is_file():
                by_role[role].append(path)
    capture.files = {role: _one_export(paths, capture) for role, paths in by_role.items()}
    _identify(capture)
    return capture


def _export_time(path: Path) -> str:
    found = re.search(r"_(\d{14,})", path.name)
    return found[1] if found else ""


def _slice_number(path: Path) -> int | None:
    found = re.search(r"_slice_(\d+)", path.name)
    return int(found[1]) if found else None


def _one_export(paths: Sequence[Path], capture: Capture) -> list[Path]:
    """Keep the files of the latest export.

    Exporting again writes the same rows under a later time. Adding both would double every total.
    """
    # torch_npu never numbers its table of kernels, so a numbered one is a copy, and yields to the original.
    oldest_first = sorted(paths, key=lambda path: (_export_time(path), path.name == "kernel_details.csv"))
    sliced = _slice_number(oldest_first[-1]) is not None
    alike = [path for path in oldest_first if (_slice_number(path) is not None) == sliced]
    latest = {re.sub(r"(?<=kernel_details)(_\d+)+|_\d{14,}|\.gz$", "", path.name): path for path in alike}
    kept = sorted(latest.values(), key=lambda path: (_slice_number(path) or 0, path.name))
    if older := [path.name for path in paths if path not in kept]:
        capture.notes.append(f"Read {kept[0].name}, and not the earlier export {', '.join(older)}.")
    numbers = {number for path in kept if (number := _slice_number(path)) is not None}
    if numbers and len(numbers) <= max(numbers):
        absent = next(number for number in range(len(numbers) + 1) if number not in numbers)
        capture.gaps.append(f"Slice {absent} is missing beside {kept[0].name}.")
    return kept


def _identify(capture: Capture) -> None:
    for path in sorted(capture.path.glob("profiler_*.json")):
        if found := re.fullmatch(r"profiler_info_(\d+)\.json", path.name):
            capture.rank = int(found[1])
        try:
            facts = read_json(path, saved=True)
        except InputError as error:
            capture.notes.append(str(error))
            continue
        capture.info.update(facts if isinstance(facts, dict) else {})
    for pattern in ("device_*/info.json*", "PROF_*/device_*/info.json*"):
        for path in sorted(capture.path.glob(pattern)):
            # The marker files beside it, such as info.json.0.done, are no JSON.
            with suppress(InputError):
                if isinstance(facts := read_json(path, saved=True), dict) and facts.get("drvVersion"):
                    capture.info["driver_version"] = facts["drvVersion"]
    if re.fullmatch(r"\d{1,9}", rank := str(capture.info.get("rank_id"))):
        capture.rank = int(rank)
    for path in capture.files.get("database", []) if capture.rank is None else []:
        if found := re.fullmatch(r"ascend_pytorch_profiler_(\d+)\.db", path.name):
            capture.rank = int(found[1])


def _loose_captures(folder: Path, names: Sequence[str]) -> Iterator[Capture]:
    files = [folder / name for name in names if name[0] != "." and (folder / name).is_file()]
    known = [path for path in files if _role(path.name)]
    # Outside a profiler's own folder, two files of one kind may well be two runs.
    roles = [_role(path.name) for path in known if _slice_number(path) in (None, 0)]
    twice = [role for role in ("kernels", "database", "trace", "statistics") if roles.count(role) > 1]
    if twice and folder.name not in ("summary", "timeline"):
        yield from (_single_file(path) for path in known if _role(path.name) == twice[0])
    elif any(path.name == "analysis.db" or _role(path.name) not in _SUMMARY_ROLES for path in known):
        yield _capture(folder, [folder])
    if "kernels" in roles and folder.name != "summary":
        yield from _renamed_tables([path for path in files if path not in known])
    if folder.name == "timeline" and known:
        return
    for path in files:
        if path.name.lower().endswith((".json", ".json.gz")) and path not in known and path.name != OWN_TRACE:
            head = _head(path)
            if '"traceEvents"' in head or re.match(r'\W*\[\s*\{.*"ph"\s*:', head, re.DOTALL):
                yield Capture(path, {"trace": [path]}, rank_in(head))


def _renamed_tables(files: Sequence[Path]) -> Iterator[Capture]:
    """Yield the kernel tables that have other names.

    `kernel_details (1).csv` beside `kernel_details.csv` is another run, not to be passed over.
    """
    for path in [path for path in files if path.suffix.lower() == ".csv"][:100]:
        with suppress(InputError):
            if role_by_header(path) == "kernels":
                yield Capture(path, {"kernels": [path]})


def _head(path: Path) -> str:
    head = b""
    with suppress(OSError, EOFError, zlib.error, InputError), open_trace(path) as file:
        while len(head) < _HEAD_BYTES and (more := file.read1(_HEAD_BYTES)):
            head += more
    return head.decode(errors="replace")


def _first_line(head: str) -> str:
    line = head.strip().partition("\n")[0].strip()[:80]
    return f"it starts with {line!r}" if line.isprintable() and "\ufffd" not in line else "it is not text"


def _single_file(path: Path) -> Capture:
    if not path.is_file():
        raise InputError(f"{path}: is neither a file nor a folder.")
    head = _head(path)
    if head.startswith("SQLite format 3"):
        role: str | None = "analysis" if "StepTraceTime" in head or path.name == "analysis.db" else "database"
    elif _role(path.name) in ("communication", "matrix"):
        role = _role(path.name)
    elif re.match(r"\ufeff?\s*[\[{]", head) and path.suffix.lower() != ".csv":
        role = "trace"
    else:
        role = role_by_header(path) or _role(path.name)
    if role is None:
        if (
            path.name.lower().endswith(archives.SUFFIXES)
            and describe_other_format(path, reads_gzip=True) is None
        ):
            raise InputError(f"{path}: is an empty, cut-off or damaged archive. Copy it again.")
        cause = (
            describe_other_format(path)
            or f"is not a profiler's file: {_first_line(head)}. Looked for {LOOKED_FOR}."
        )
        raise InputError(f"{path}: {cause}")
    capture = Capture(path, {role: [path]}, rank_in(head))
    if _slice_number(path) is not None:
        capture.gaps.append(f"{path.name} is one slice of an export. Give its folder to read them all.")
    return capture
