"""The config of an autofuse run: where the fused operators come from, and how each is replayed."""

from typing import Literal

from pydantic import Field, ValidationInfo, model_validator

from fusebench.config.accuracy import Thresholds
from fusebench.config.base import (
    DeviceName,
    Environment,
    FunctionReference,
    InputPath,
    JobConfig,
    Model,
    OutputPath,
    Params,
    Program,
    Text,
    checks_files,
    problem,
)
from fusebench.config.device import DeviceOptions
from fusebench.config.measure import MIN_PROCESSES, Limits, Measure
from fusebench.config.signatures import check_call

Revision = Literal["26.0", "26.1"]
"""The releases of msprof-analyze that ship the two interfaces of ExecuteGraph_C."""

_CAPTURED = ("whole_graph", "subgraph_dir", "dump_path")


class TensorFlowModel(Model):
    """The model of engine xla."""

    saved_model: InputPath | None = None
    """The folder of a SavedModel. It takes the place of `factory`."""
    signature: Text = "serving_default"
    """The SavedModel's signature to call."""
    inputs: dict[str, InputPath] = Field(default_factory=dict)
    """For a SavedModel: an npy file for each input, by name. Float inputs left out get seeded noise."""
    factory: FunctionReference | None = None
    """`model.py:build`. `build(device, **params)` returns a tf.function and its example inputs."""
    params: Params = Field(default_factory=dict)
    """Keyword arguments of the factory."""

    @model_validator(mode="after")
    def _check_source(self, info: ValidationInfo) -> "TensorFlowModel":
        if not self.saved_model and not self.factory:
            raise problem("give 'saved_model' or 'factory'.")
        if self.inputs and not self.saved_model:
            raise problem("only a saved_model takes this key; a factory returns its own inputs.", "inputs")
        if self.factory and not self.saved_model and checks_files(info):
            check_call(self.factory, 1, self.params)
        return self


class CaptureConfig(Model):
    """How engine ge runs the model to get its graph, subgraphs and dumps."""

    script: InputPath
    """The TensorFlow script. It turns dumping on with `fusebench_dump`."""
    args: list[Text] = Field(default_factory=list)
    """The script's arguments."""
    workdir: InputPath | None = None
    """The script's working directory. By default, a new folder in the run's."""
    dump_step: Text = Field("0", pattern=r"^\d+(-\d+)?(\|\d+(-\d+)?)*$")
    """The iterations to dump, such as 0 or 0|3-5."""
    accuracy: bool = False
    """Capture with fusion off too, and compare each fused operator's outputs."""
    min_free_gb: float = Field(5, ge=0)
    """Refuse to start with less free disk than this."""
    timeout_s: float = Field(3600, gt=0)
    """The longest that one run of the script may take."""


class Replay(Model):
    """How engine ge replays each fused operator."""

    library: InputPath | None = None
    """The path of ExecuteGraph_C.so. By default it is looked for on the replay interpreter's path."""
    revision: Literal["auto", "26.0", "26.1"] = "auto"
    """The library's interface: 26.0 runs under torch_npu, 26.1 under msprof. auto reads it from the file."""
    python: Program | None = None
    """The interpreter that the library was built for, if not fusebench's own."""
    passes: int = Field(4, ge=1, le=100)
    """Fresh processes a side, in alternating order. An interval needs three."""
    warmup: int = Field(1, ge=0)
    """Unmeasured calls of each operator in each process."""
    repeats: int = Field(3, ge=1, le=1000)
    """Measured calls of each operator in each process. Every call compiles again."""
    operator_timeout_s: float = Field(600, gt=0)
    """The longest that all calls of one operator may take in one process."""
    overhead_timeout_s: float = Field(1800, gt=0)
    """The longest that a process may spend on starting and on exporting its profile."""

    @model_validator(mode="before")
    @classmethod
    def _revision_as_text(cls, data: object) -> object:
        if isinstance(data, dict) and isinstance(data.get("revision"), float):
            return data | {"revision": str(float(data["revision"]))}
        return data


class GroupMeasure(Measure):
    """A benchmark's settings, with defaults for steps that are short and many."""

    budget_s: float = Field(4, gt=0)
    """The most wall time spent taking turns for one group, warm-up included, compiling not."""
    max_processes: int = Field(4, ge=MIN_PROCESSES, le=200)
    """The most fresh processes. Each gets an equal part of the budget."""


class AutofuseConfig(JobConfig):
    flow: Literal["autofuse"] = "autofuse"
    """The kind of job."""
    engine: Literal["ge", "xla"] = "ge"
    """ge is Ascend's graph engine; xla runs on a CPU or GPU."""
    device: DeviceName = "auto"
    """For ge, npu:N; for xla, cpu or cuda:N. auto takes the first that the engine can use."""
    python: Program | None = None
    """The interpreter that has TensorFlow, if not fusebench's own."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for the model and the replay, such as AUTOFUSE_FLAGS."""
    model: TensorFlowModel | None = None
    """For xla: the model."""
    capture: CaptureConfig | None = None
    """For ge: the script to run. It is not run when whole_graph, subgraph_dir and dump_path are given."""
    whole_graph: InputPath | None = None
    """For ge: a Build graph that you already have, as txt or JSON, or a folder of them."""
    subgraph_dir: InputPath | None = None
    """For ge: the folder of its subgraph files."""
    dump_path: InputPath | None = None
    """For ge: the folder of its dumps, raw or as npy."""
    output_path: OutputPath | None = None
    """A folder that also gets the workbook, the page, autofuse_enabled/ and autofuse_disabled/."""
    operators: list[Text] = Field(default_factory=list)
    """Replay only the operators whose names match one of these patterns, such as *_reduce_*."""
    whole_model: bool = False
    """Also time the whole model with fusion off and on."""
    replay: Replay = Field(default_factory=Replay)
    """For ge: how each operator is replayed."""
    measure: GroupMeasure = Field(default_factory=GroupMeasure)
    """For xla: how each group is timed. ge reads only min_effect_pct and warmup_steps."""
    accuracy: Thresholds = Field(default_factory=Thresholds)
    """When a fused operator's output counts as wrong: at the thresholds for FAIL."""
    skip_accuracy: bool = False
    """Let an operator whose output was not checked pass measure.max_slowdown_pct."""
    limits: Limits = Field(default_factory=Limits)
    """For xla: when a worker counts as hung."""
    device_options: DeviceOptions = Field(default_factory=DeviceOptions)
    """How the device is set up and watched."""

    @property
    def captures(self) -> bool:
        return self.engine == "ge" and self.whole_graph is None

    @model_validator(mode="after")
    def _check_engine(self) -> "AutofuseConfig":
        if self.engine == "xla":
            self._check_xla()
        else:
            self._check_ge()
        return self

    def _check_xla(self) -> None:
        if self.model is None:
            raise problem("engine xla needs 'model', with a saved_model or a factory.")
        for key in ("capture", *_CAPTURED):
            if getattr(self, key) is not None:
                raise problem("only engine ge takes this key.", key)
        if self.device.startswith("npu"):
            raise problem("XLA does not run on an NPU. Use engine ge.", "device")

    def _check_ge(self) -> None:
        if self.model is not None:
            raise problem("only engine xla takes this key. Engine ge runs capture.script.", "model")
        if not self.device.startswith(("auto", "npu")):
            raise problem("engine ge needs an NPU. Use engine xla on a CPU or GPU.", "device")
        missing = [key for key in _CAPTURED if getattr(self, key) is None]
        if 0 < len(missing) < len(_CAPTURED):
            raise problem(f"{', '.join(_CAPTURED)} go together: add {' and '.join(missing)}.")
        if missing and self.capture is None:
            raise problem(f"engine ge needs 'capture', or {', '.join(_CAPTURED)}.")
        if self.whole_model and self.capture is None:
            raise problem("timing the whole model needs capture.script.", "whole_model")
