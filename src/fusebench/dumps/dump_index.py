"""A folder of raw dumps or npy files, indexed by operator, execution and input or output."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fusebench.dumps import dump_names
from fusebench.dumps.dtypes import Array
from fusebench.dumps.dump import Kind, RawTensor, read_dump
from fusebench.dumps.dump_names import mangle
from fusebench.dumps.npy import load_npy
from fusebench.errors import InputError
from fusebench.files import natural_key

_CONVERTED = re.compile(r"(.+)\.(input|output)\.([0-9]{1,9})(\.[0-9]+(?:x[0-9]+)*)?\.npy")
# What the vendor's scripts save from TensorFlow, ONNX and Caffe: <name>.<output>.<time>.npy
_FRAMEWORK = re.compile(r"(.+)\.([0-9]{1,9})\.([0-9]{10,20})\.npy")


@dataclass(frozen=True)
class Tensor:
    path: Path
    raw: RawTensor | None = None
    """The dump's record of dtype, layout and origin. An npy file has none."""
    rearranged: bool = False
    """An npy that was taken out of its stored layout when it was converted."""

    def load(self) -> Array:
        """Returns the values, read-only. bf16 comes as float32, and msaccucmp's scalars have shape (1,)."""
        return self.raw.load() if self.raw else load_npy(self.path)


@dataclass(frozen=True)
class Execution:
    """One run of one operator."""

    name: str
    """From a raw dump's header where it has one, and otherwise as mangled in the file's name."""
    op_type: str | None
    folder: Path
    time_us: int | None
    inputs: Mapping[int, Tensor] = field(default_factory=dict)
    """By index, ascending."""
    outputs: Mapping[int, Tensor] = field(default_factory=dict)
    exact_name: bool = False
    task: int = 0

    @property
    def iteration(self) -> int | None:
        """Returns the folder's name, if it can be an iteration.

        Iterations that share a folder differ in time.
        """
        return int(self.folder.name) if re.fullmatch(r"[0-9]{1,9}", self.folder.name) else None

    @property
    def device(self) -> int | None:
        return int(self._run_folders[1]) if self._run_folders else None

    @property
    def stamp(self) -> str | None:
        """Returns the name of the folder that GE made for its run."""
        return self._run_folders[0] if self._run_folders else None

    @cached_property
    def _run_folders(self) -> tuple[str, str] | None:
        """Finds GE's `<YYYYMMDDhhmmss>/<device>/` in the path."""
        found = re.findall(r"/([0-9]{14})/([0-9]{1,4})(?=/|$)", self.folder.absolute().as_posix())
        return found[-1] if found else None

    def tensors(self, kind: Kind) -> Mapping[int, Tensor]:
        return self.inputs if kind == "input" else self.outputs


@dataclass(frozen=True)
class Unreadable:
    path: Path
    name: str | None
    """The operator, mangled, if the file's name tells it."""
    message: str


@dataclass(frozen=True)
class DumpIndex:
    root: Path
    executions: tuple[Execution, ...]
    """In order of time, where the files tell it, and otherwise of name."""
    unreadable: tuple[Unreadable, ...] = ()

    def find(self, op_name: str) -> list[Execution]:
        """Returns every execution of an operator, earliest first, given its name in the graph."""
        candidates = self._by_mangled_name.get(mangle(op_name), [])
        return [found for found in candidates if not found.exact_name or found.name == op_name]

    def problems(self, op_name: str) -> list[str]:
        """Says why files of this operator could not be indexed."""
        return [problem.message for problem in self.unreadable if problem.name == mangle(op_name)]

    @cached_property
    def _by_mangled_name(self) -> dict[str, list[Execution]]:
        grouped = defaultdict(list)
        for execution in self.executions:
            grouped[mangle(execution.name)].append(execution)
        return dict(grouped)


def index_dumps(source: Path) -> DumpIndex:
    """Index one file, or a folder at every depth. Raises InputError if nothing in it can be read."""
    root = source if source.is_dir() else source.parent
    executions: list[Execution] = []
    unreadable: list[Unreadable] = []
    for folder, names in dump_names.walk(source):
        mapping = dump_names.read_mapping(folder)
        found = _npy_executions(root, folder, [name for name in names if name.endswith(".npy")], mapping)
        for name in names:
            meant = mapping.get(name, name)
            if name.endswith(".npy") or meant.startswith(dump_names.OVERFLOW_PREFIX):
                continue
            if source.is_file() or dump_names.is_dump_name(name):
                try:
                    # A raw dump knows more than npy files converted beside it.
                    found[name] = _raw_execution(folder / name, meant)
                except InputError as error:
                    parsed = dump_names.parse_dump_name(meant)
                    op_name = parsed.op_name if parsed else None
                    unreadable.append(Unreadable(folder / name, op_name, str(error)))
        executions += _join_halves(sorted(found.values(), key=_order))
    if not executions:
        raise InputError(
            unreadable[0].message
            if unreadable
            else f"{source}: holds no dump and no npy file. Give the folder that dump_path names, or the "
            "output of `fusebench convert dump`."
        )
    return DumpIndex(root, tuple(sorted(executions, key=_order)), tuple(unreadable))


def _order(execution: Execution) -> tuple[int, list[str], int, list[str]]:
    folder, name = natural_key(str(execution.folder)), natural_key(execution.name)
    return execution.time_us or 0, folder, execution.task, name


def _raw_execution(path: Path, meant: str) -> Execution:
    dump, parsed = read_dump(path), dump_names.parse_dump_name(meant)
    return Execution(
        name=dump.op_name or (parsed.op_name if parsed else meant),
        op_type=parsed.op_type if parsed else None,
        folder=path.parent,
        time_us=parsed.time_us if parsed else dump.time_us or None,
        inputs={tensor.index: Tensor(path, tensor) for tensor in dump.inputs},
        outputs={tensor.index: Tensor(path, tensor) for tensor in dump.outputs},
        exact_name=bool(dump.op_name),
        task=parsed.task if parsed else 0,
    )


def _npy_executions(
    root: Path, folder: Path, names: list[str], mapping: Mapping[str, str]
) -> dict[str, Execution]:
    """Groups npy files by the name of the dump that each was made from."""
    heads: dict[str, Execution] = {}
    tensors: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)
    latest: dict[str, str] = {}

    def plain(name: str) -> Execution:
        # With no time to tell them apart, files of one name in two folders are two operators.
        return Execution((folder.relative_to(root) / name).as_posix(), None, folder, None)

    for name in sorted(names, key=lambda name: _time_in(mapping.get(name, name))):
        meant, tensor = mapping.get(name, name), Tensor(folder / name)
        if converted := _CONVERTED.fullmatch(meant):
            key, kind, index = converted[1], converted[2], int(converted[3])
            tensor = replace(tensor, rearranged=bool(converted[4]))
            parsed = dump_names.parse_dump_name(mapping.get(key, key))
            head = plain(key)
            if parsed:
                head = Execution(parsed.op_name, parsed.op_type, folder, parsed.time_us, task=parsed.task)
        elif framework := _FRAMEWORK.fullmatch(meant):
            kind, index = "output", int(framework[2])
            # The outputs of one execution each have a time of their own.
            if framework[1] not in latest or index in tensors[latest[framework[1]], kind]:
                latest[framework[1]] = meant
            key, head = latest[framework[1]], Execution(framework[1], None, folder, int(framework[3]))
        else:
            key, kind, index, head = meant, "output", 0, plain(meant.removesuffix(".npy"))
        heads.setdefault(key, head)
        if index not in tensors[key, kind] or not tensor.rearranged:
            tensors[key, kind][index] = tensor
    return {
        key: replace(
            head,
            inputs=dict(sorted(tensors[key, "input"].items())),
            outputs=dict(sorted(tensors[key, "output"].items())),
        )
        for key, head in heads.items()
    }


def _time_in(name: str) -> int:
    framework = _FRAMEWORK.fullmatch(name)
    return int(framework[3]) if framework else 0


def _join_halves(executions: list[Execution]) -> Iterator[Execution]:
    """Joins the two files of a collective operator, which writes its inputs first and its outputs later."""
    waiting: dict[tuple[str, str | None], Execution] = {}
    for execution in executions:
        key = (execution.name, execution.op_type)
        earlier = waiting.pop(key, None)
        if earlier and execution.outputs and not execution.inputs:
            yield replace(earlier, outputs=execution.outputs)
            continue
        if earlier:
            yield earlier
        if execution.inputs and not execution.outputs:
            waiting[key] = execution
        else:
            yield execution
    yield from waiting.values()
