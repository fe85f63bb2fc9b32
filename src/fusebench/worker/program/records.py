"""What the host tells a program's hooks, and what they write back. Nothing here holds an input's values."""

import json
import os
from pathlib import Path
from typing import TypedDict

VARIABLE = "FUSEBENCH_PROGRAM"
CALLS_LIMIT_BYTES = 256 << 20
"""For the inputs that are kept of one model."""


Digest = dict[str, float]


class WatchSettings(TypedDict):
    folder: str
    """Each process writes PID.json here, and its files into the folder PID."""
    keep_calls: bool
    model_limit_bytes: int
    """A larger model is not saved."""
    time_layers: bool
    cloudpickle: str
    """A folder with that package alone, for a Python that lacks it."""


class Identity(TypedDict):
    """How a model is recognised in another run of its program."""

    class_name: str
    shapes: str
    """A digest of its parameters' names and shapes."""
    number: int
    """Its place, from 1, among the models with that class and those shapes, in the order of first calls."""


class Target(TypedDict):
    name: str
    identity: Identity
    entries: list[str]
    recipe: str | None
    """The folder. Without one, the model is only timed."""


class ApplySettings(TypedDict):
    targets: list[Target]
    folder: str | None
    """Where each process writes its times, as PID.json. Without it, nothing is timed."""


class TargetTimes(TypedDict):
    calls: int
    total_s: float
    startup_s: float
    """For applying the recipe and warming it up."""


class LayerRecord(TypedDict):
    name: str
    class_name: str
    calls: int
    total_s: float


class ModelRecord(TypedDict):
    identity: Identity
    number_in_class: int
    expression: str | None
    """What the program calls it, such as `pipe.unet`."""
    place: str | None
    """The file and line of its first call."""
    entries: list[str]
    called_by: str | None
    device: str
    parameters: int
    threads: int
    calls: int
    total_s: float
    layers: list[LayerRecord]
    overlaps: list[int]
    """The earlier models, by position, with which it shares a layer."""
    obstacle: str | None
    """Why it cannot be tuned."""
    notes: list[str]
    component: str | None
    """Its attribute in the pipeline that calls it."""
    model_file: str | None
    calls_file: str | None
    timed_calls: int
    first_call_file: str | None
    first_output: Digest | None
    """With that call, it shows whether the saved model is a true copy."""


class ProcessRecord(TypedDict):
    python: str
    arguments: list[str]
    """What follows Python's own options: a script, or -m or -c, and the rest."""
    cwd: str
    import_path: list[str]
    has_torch: bool
    ranks: int
    visible_devices: dict[str, str]
    total_s: float
    """From Python's start to the end of the program's code."""
    overhead_s: float
    """Spent on saving, during that time and after it."""
    importing_s: float
    loading_s: float
    lines: dict[str, float]
    """Seconds in the program's own code, by its line."""
    models: list[ModelRecord]


def write_record(folder: str, record: object) -> None:
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(record))
