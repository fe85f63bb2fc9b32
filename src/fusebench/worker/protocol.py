"""The values that pass between the host and a worker, as JSON. The requests are the methods of `Session`."""

from typing import Any, TypedDict


class SideSpec(TypedDict):
    kind: str
    device: str
    in_process: bool
    watched: bool
    holds_out: bool
    params: dict[str, Any]
    settings: dict[str, Any]
    optimizations: list[dict[str, Any]]
    workspace: str | None
    scratch: str


class SideInfo(TypedDict):
    notes: list[str]
    has_output: bool
    has_module: bool
    has_final: bool
    can_profile: bool
    self_timed: bool
    has_metrics: bool
    items: dict[str, float]
    """What one step gets done, such as 32 `tokens`."""
    layers: int
    """Those of its module that hold weights."""
    steps_per_sample: int
    steps_by_probe: bool
    """The timed step is the very call that is checked, and not a sampler round it."""
    traffic: list[str]
    """The shape of each input of the traffic. The further inputs' numbers come after theirs."""
    timed_inputs: list[int]
    """The numbers of those that a step goes through. A search leaves some out."""
    unseen_shapes: list[str]
    """Those of the traffic that a tuning keeps for its confirmation."""
    further_inputs: int
    other_shapes: int
    """How many of the further inputs, at their end, have a shape that the config did not ask for."""
    has_stepped: bool
    """The step has already run, to find where the optimisations go. In the next process it will not."""
    prepare_s: float
    """What it took to apply the optimisations."""
    recipe_calls: list["RecipeCall"]


class _Call(TypedDict):
    part: str
    plan: dict[str, Any]


class RecipeCall(_Call, total=False):
    """One call of a recipe: `apply(module, **plan)` of the entry `part`. The other keys are its plan's."""

    files: dict[str, str]
    precision: str | None
    imports: dict[str, list[str]]
    model: dict[str, Any] | None
    """The `Outline` of the model that the plan was found on."""


class _Places(TypedDict):
    steps: list[dict[str, Any]]
    """The keyword arguments of each call of the entry's `apply`: literals, such as layers' names."""
    targets: list[str]
    """The names of the modules that change."""
    refused: list[str]
    """One sentence for each kind of place that is left alone, with the reason."""


class Plan(_Places, total=False):
    files: dict[str, str]
    """Further arguments of `apply`, each the path of a file or a folder that a recipe carries."""
    precision: str
    """The floating-point type that it computes in, if not the model's own."""
    also_affects: list[str]
    """The names of further modules whose time it changes, such as one whose work it takes over."""
    matched: int
    """How many things it changes, if they are no modules."""
    imports: dict[str, list[str]]
    """For a user's function: the `path` to its imports, and those that are `shared` with the workload."""


class Proved(TypedDict):
    name: str
    modules_matched: int
    calls_per_step: int | None
    refused: list[str]
    remark: str
    shapes: str | None


class Recompilation(TypedDict):
    """A call in which torch.compile made new code."""

    seconds: float
    shape: str | None
    """Of the timed input, if the workload has traffic."""
    cause: str


class MemoryUse(TypedDict):
    peak_bytes: int | None
    held_bytes: int | None
    free_bytes: int | None


class TensorSummary(TypedDict):
    """A few figures of one array or text."""

    size: int
    exact: bool
    """It holds whole numbers that are no pixels, or a text's checksum."""
    flaw: str
    """NaN, Inf, -Inf, or empty."""
    rms: float
    samples: list[float]
    sums: list[float]
    """Of equal blocks, so that a change between the samples shows too."""


class OutputSummary(TypedDict):
    call: int
    outputs: dict[str, TensorSummary]


class Rounding(TypedDict):
    """How a call is rounded, to see how far that moves its output."""

    bits: int
    """The significant bits that a value keeps."""
    grid: int
    """Each number gives another rounding of the same size. 0 is the precision's own."""
    low_weights: bool
    """As a model whose weights are in that precision, and not as autocast does."""


class CallSpec(TypedDict):
    folder: str
    number: int
    """From 1. It sets the seed."""
    input: int
    """0 for the step's own, or the number of another input."""
    final: bool
    """The whole job, and not one call."""
    media: str | None
    rounding: Rounding | None


class Examined(TypedDict):
    seconds: float
    added_bytes: int
    draws: str | None
    """The state of the random generators after the call, if it drew from them."""
    trains: bool
    compiled: bool
    """torch.compile made new code in it."""
    lingers: bool
    """Other threads went on working after it returned."""
    unfinished: bool
    """And its output changed meanwhile."""
    overwritten: list[str]
    """The outputs of earlier calls that it changed."""
    reused: list[str]
    """Its outputs that lie in the same memory as those of the call before."""
    weight_dtypes: list[str]
    passes: int
    """About how many times it ran the model. Only a call with `rounding` counts them."""
    summary: OutputSummary
    media: list[str]


class Roofline(TypedDict):
    """What a device can do in one precision."""

    operations_per_s: float
    bytes_per_s: float
    weight_bytes: float
    step_s: float


class Floor(TypedDict):
    """The work of a step's products, and the least time for it."""

    operations: int
    weights_read: int
    precisions: dict[str, Roofline]


class Products(TypedDict):
    """The matrix products and convolutions of one step."""

    dtypes: list[str]
    calls: int
    values: int
    """In their results."""
