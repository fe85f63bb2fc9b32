"""What the worker needs from any workload."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..optimizations.runtime.outline import Outline
from ..ranks import Rank

Call = Callable[[], object]


@dataclass(frozen=True)
class Request:
    """What a kind's `build(request) -> Workload` is given."""

    device: str
    """`cpu`, `cuda:N` or `npu:N`."""
    params: dict[str, Any]
    """For a built-in kind: validated, with every default filled in."""
    settings: dict[str, Any]
    """The other keys of the config's `workload`, such as `factory`."""
    workspace: Path | None
    """This side's checkout, already first on the import path."""
    scratch: Path
    """A folder that all workers of one run share, for what is computed once."""
    rank: Rank = field(default_factory=Rank)


@dataclass
class Inputs:
    """What `probe` can be given. The traffic, or else the first, is timed. The others are only checked."""

    choices: Sequence[Any] = (None,)
    other_shapes: int = 0
    """How many, at the end, have a shape that the config did not ask for, and that a side may refuse."""
    fresh: Callable[[Any], Any] = lambda choice: choice
    """Copies an input for one call. The next copy then often gets its address, as in real use."""
    shapes: Sequence[str] = ()
    """The shape of each of the first choices, which are the traffic. Without traffic there are none."""
    planned: Sequence[int] = ()
    """The numbers of those that a search times, and that an optimisation is fitted to."""
    typical: int = 0
    """The number of one of middling size among the planned."""
    chosen: int = 0
    now: Any = field(init=False)
    timed: Sequence[int] = field(init=False)
    """The numbers of those that one step goes through."""

    def __post_init__(self) -> None:
        self.now, self.timed = self.choices[0], range(len(self.shapes))

    @property
    def first_further(self) -> int:
        return max(1, len(self.shapes))

    @property
    def unseen_shapes(self) -> list[str]:
        return sorted(set(self.shapes) - {self.shapes[number] for number in self.planned})

    def hold_out(self) -> None:
        """Leave out about half of the inputs, so that a search leaves some for its confirmation."""
        kept = self.first_further + (len(self.choices) - self.first_further) // 2
        self.other_shapes = max(0, self.other_shapes - (len(self.choices) - kept))
        self.choices, self.timed = self.choices[:kept], self.planned

    @contextmanager
    def using(self, number: int) -> Iterator[None]:
        """Chooses an input for the block. The step takes no argument, so its wrappers need not know."""
        if number or self.shapes:
            self.chosen, self.now = number, self.fresh(self.choices[number])
        try:
            yield
        finally:
            self.chosen, self.now = 0, self.choices[0]

    def in_turn(self, call: Call, numbers: Sequence[int]) -> Call:
        """Return what makes the call on each of these inputs, and gives the last output."""

        def on_each() -> object:
            for number in numbers:
                # The last output is dropped first, or it would add to this call's memory.
                output = None
                with self.using(number):
                    output = call()
            return output

        return on_each if numbers else call


@dataclass
class Workload:
    new_stepper: Callable[[], Call]
    """Makes a callable that does one step a call, without end. Each side gets its own, so that both
    go through the same sequence of steps. Optimisations go on and off between calls.
    With traffic it is one call on `inputs.now`, and a step is that call on each timed input."""
    probe: Call
    """One model call, on `inputs.now`. Its outputs gate the verdict."""
    module: Any = None
    """The `nn.Module` that optimisations apply to."""
    outline: Outline | None = None
    """Its entries: the calls by which the step enters the module, such as `generate`. Seen from one step."""
    brief: Call | None = None
    """A shorter `probe` that still calls the model in every way, for finding where an optimisation goes."""
    final: Call | None = None
    """The whole job from its start, such as all denoising steps."""
    calibration: Call | None = None
    """Whole jobs on inputs that no check uses, for an optimisation that learns from them."""
    save_media: Callable[[object, Path], list[str]] | None = None
    """Given the output of `final`, or else of `probe`, writes files such as an mp4 and names them."""
    reported_s: Callable[[], float] | None = None
    """The last step's time as the workload itself measured it, used in place of wall time."""
    metrics: Callable[[], dict[str, float]] | None = None
    """Further figures of the last step. `readings.py` has the rule for their names."""
    items: dict[str, float] = field(default_factory=dict)
    """What one step gets done, such as 32 `tokens`. Each gives a rate."""
    has_output: bool = True
    """False when there is nothing to compare, so that accuracy is `not_checked`."""
    inputs: Inputs = field(default_factory=Inputs)
    may_train: bool = False
    can_profile: bool = True
    steps_per_sample: int = 1
    """Denoising steps of one sample, for the tutorial's metrics."""
    files: list[Path] = field(default_factory=list)
    """Code that it runs without importing it."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the report."""
    controls: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """What its kind's launcher can ask of it, in JSON's types."""
