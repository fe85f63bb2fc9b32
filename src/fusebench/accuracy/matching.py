"""Which tensor of the reference each tensor of the actual run stands for."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusebench.dumps.dump import Kind
from fusebench.dumps.dump_index import DumpIndex, Execution, Tensor
from fusebench.dumps.dump_names import mangle, walk
from fusebench.dumps.graph import Descriptor, Op, Port, read_graph

How = Literal["name", "origin", "producer", "value"]
Turn = tuple[int | None, int | None, int]
"""The device, the iteration, and which of the operator's executions there. None where it is not used."""

_BUILD_GRAPH = re.compile(r"ge_proto_.*_Build\.(txt|json)")


@dataclass(frozen=True, eq=False)
class OperatorRun:
    """One execution of an operator, with what the graph says of it."""

    execution: Execution
    op: Op | None
    turn: Turn

    @property
    def name(self) -> str:
        return self.op.name if self.op else self.execution.name

    def places(self, kind: Kind) -> list["Place"]:
        return [Place(self, kind, index) for index in self.execution.tensors(kind)]

    @property
    def connected(self) -> list[int]:
        """Return each dumped input's index in the graph. A dump can leave unused optional inputs out."""
        if not self.op:
            return []
        every = list(range(len(self.op.inputs) or len(self.op.sources)))
        used = [index for index in every if not (self.op.inputs and self.op.inputs[index].unused)]
        count = max(self.execution.inputs, default=-1) + 1
        return every if count == len(every) else used if count in (0, len(used)) else []


@dataclass(frozen=True)
class Place:
    """One input or output of a step."""

    step: OperatorRun
    kind: Kind
    index: int

    @property
    def tensor(self) -> Tensor:
        return self.step.execution.tensors(self.kind)[self.index]

    @property
    def descriptor(self) -> Descriptor | None:
        op, index = self.step.op, self._graph_index
        descriptors = () if op is None else op.inputs if self.kind == "input" else op.outputs
        return descriptors[index] if index is not None and index < len(descriptors) else None

    @property
    def source(self) -> Port | None:
        """Return the output that feeds this input."""
        op, index = self.step.op, self._graph_index
        return op.sources[index] if op and index is not None and index < len(op.sources) else None

    @property
    def origin(self) -> Port | None:
        """Return the output of the user's graph that this output stands for."""
        raw, descriptor = self.tensor.raw, self.descriptor
        return (raw.origin if raw else None) or (descriptor.origin if descriptor else None)

    @property
    def _graph_index(self) -> int | None:
        if self.kind == "output":
            return self.index
        connected = self.step.connected
        return connected[self.index] if self.index < len(connected) else None


@dataclass(frozen=True)
class Match:
    candidates: list[Place]
    how: How
    """With `value`, a candidate counts only if it agrees; otherwise there is one candidate."""


def read_ops(source: Path | None) -> dict[str, Op]:
    """Read the operators of one graph file, or of every Build graph below a folder, by name."""
    if source is None:
        return {}
    paths = [source]
    if source.is_dir():
        paths = [folder / name for folder, names in walk(source) for name in names]
        paths = [path for path in paths if _BUILD_GRAPH.fullmatch(path.name)]
    return {op.name: op for path in paths for op in read_graph(path).ops}


class Matcher:
    """Pairs the tensors of two runs: by origin names where the graphs have them, and else by name."""

    def __init__(
        self, reference: DumpIndex, actual: DumpIndex, reference_ops: Mapping[str, Op], ops: Mapping[str, Op]
    ) -> None:
        sides = (reference.executions, actual.executions)
        exact = all(execution.exact_name for side in sides for execution in side)
        self._key: Callable[[str], str] = str if exact else mangle
        self._ops = ops
        by_device = any(len({execution.device for execution in side}) > 1 for side in sides)
        by_device &= all(any(execution.device is not None for execution in side) for side in sides)
        left, right = ({execution.iteration for execution in side} for side in sides)
        by_iteration = bool(left & right) and None not in left | right
        self.reference = self._steps(reference, reference_ops, by_device, by_iteration)
        self.actual = self._steps(actual, ops, by_device, by_iteration)

        self._by_name = {(self._key(step.name), step.turn): step for step in self.reference}
        self._actual_by_name = {(self._key(step.name), step.turn): step for step in self.actual}
        self._by_origin: dict[tuple[str, int, Turn], Place] = {}
        for step in self.reference:
            for place in step.places("output"):
                self._add(place.origin or (step.name, place.index), place)
        # Model inputs and constants are dumped only as the inputs of what reads them.
        for step in self.reference:
            for place in step.places("input"):
                if place.source:
                    self._add(_origin_of(place.source, reference_ops), place)

    def match(self, place: Place) -> Match | None:
        return self._output(place) if place.kind == "output" else self._input(place)

    def producers(self, step: OperatorRun) -> list[Place | None]:
        """Find the dumped output, if any, that fed each input which the graph gives an actual step."""
        found: list[Place | None] = []
        for name, index in filter(None, step.op.sources if step.op else ()):
            producer = self._actual_by_name.get((self._key(name), step.turn))
            dumped = producer and index in producer.execution.outputs
            found.append(Place(producer, "output", index) if producer and dumped else None)
        return found

    def _steps(
        self, index: DumpIndex, ops: Mapping[str, Op], by_device: bool, by_iteration: bool
    ) -> list[OperatorRun]:
        mangled = {mangle(name): op for name, op in ops.items()}
        seen: Counter[tuple[str, int | None, int | None]] = Counter()
        steps = []
        for execution in index.executions:
            device = execution.device if by_device else None
            iteration = execution.iteration if by_iteration else None
            series = (self._key(execution.name), device, iteration)
            op = ops.get(execution.name) or (
                None if execution.exact_name else mangled.get(mangle(execution.name))
            )
            steps.append(OperatorRun(execution, op, (device, iteration, seen[series])))
            seen[series] += 1
        return steps

    def _add(self, port: Port, place: Place) -> None:
        self._by_origin.setdefault((self._key(port[0]), port[1], place.step.turn), place)

    def _find(self, port: Port, turn: Turn) -> Place | None:
        return self._by_origin.get((self._key(port[0]), port[1], turn))

    def _namesake(self, step: OperatorRun) -> OperatorRun | None:
        """Find the reference's step of this name, unless the graphs show that it computes something else."""
        other = self._by_name.get((self._key(step.name), step.turn))
        if other is None:
            return None
        for first, second in ((step, other), (other, step)):
            for place in first.places("output"):
                if not place.origin or place.index not in second.execution.outputs:
                    continue
                theirs = Place(second, "output", place.index).origin
                if theirs and (self._key(theirs[0]), theirs[1]) != (
                    self._key(place.origin[0]),
                    place.origin[1],
                ):
                    return None
                if not theirs and self._absorbed(place, first is step):
                    return None
        return other

    def _absorbed(self, place: Place, is_actual: bool) -> bool:
        """Tell whether a fusion kept this operator's name for an output that a later one used to give."""
        step, origin = place.step, place.origin
        if origin is None or self._key(origin[0]) == self._key(step.name):
            return False
        if step.op and step.name in step.op.original_names:
            return True
        # A conversion that the compiler inserted also has another's origin, but comes after that operator.
        own = self._actual_by_name if is_actual else self._by_name
        others = self._by_name if is_actual else self._actual_by_name
        wanted = (self._key(origin[0]), step.turn)
        return wanted in others and wanted not in own

    def _output(self, place: Place) -> Match | None:
        other = self._namesake(place.step)
        if other and place.index in other.execution.outputs:
            return Match([Place(other, "output", place.index)], "name")
        found = self._find(place.origin or (place.step.name, place.index), place.step.turn)
        return Match([found], "origin") if found else None

    def _input(self, place: Place) -> Match | None:
        step, other = place.step, self._namesake(place.step)
        if other and other.execution.inputs.keys() == step.execution.inputs.keys():
            return Match([Place(other, "input", place.index)], "name")
        if place.source and (found := self._find(_origin_of(place.source, self._ops), step.turn)):
            return Match([found], "producer")
        candidates = [candidate for part in self._parts(step) for candidate in part.places("input")]
        return Match(candidates, "value") if candidates else None

    def _parts(self, step: OperatorRun) -> Iterator[OperatorRun]:
        """Return the reference's steps that a fused step replaced."""
        origins = (place.origin[0] for place in step.places("output") if place.origin)
        for name in dict.fromkeys([*(step.op.original_names if step.op else ()), *origins, step.name]):
            if part := self._by_name.get((self._key(name), step.turn)):
                yield part


def _origin_of(port: Port, ops: Mapping[str, Op]) -> Port:
    outputs = ops[port[0]].outputs if port[0] in ops else ()
    return (outputs[port[1]].origin if port[1] < len(outputs) else None) or port
