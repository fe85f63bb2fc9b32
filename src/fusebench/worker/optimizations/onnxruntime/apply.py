"""Run the model in ONNX Runtime, with its threads set."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.engines import Engine, run_in
from ..runtime.fingerprint import processor
from ..runtime.handle import Handle
from ..runtime.kernel_times import Kernel
from ..runtime.programs import arrays_of, library, products_in, read_limits, write_limits
from ..runtime.shapes import Form

MODEL = "model.onnx"
TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"
_FIRST_INPUT = "input"
_SOURCE = re.compile(r"<(\w+)>")


def apply(module: nn.Module, forms: Sequence[Form], int8: bool = False, **files: Path) -> Handle:
    return run_in(engine_for(int8), module, forms, files)


def engine_for(int8: bool = False) -> Engine:
    library("onnxruntime", TELEMETRY_OFF)
    return Engine(
        "onnxruntime",
        _convert,
        lambda folder, _: Session(folder),
        lambda folder, _: _Profiler(folder),
        # Without VNNI, sums of int8 products can saturate.
        tied_to=repr(processor()) if int8 else "",
        building_again="converts it again" + ", without int8, which needs a new tuning" * int8,
        remedy="It needs onnxscript.",
    )


def sources_of(name: str) -> frozenset[str]:
    """Return the exported program's nodes that one of ONNX Runtime's comes from."""
    return frozenset(_SOURCE.findall(name))


def _convert(program: Any, folder: Path) -> None:
    write_limits(program, folder)
    nodes = {weight: node for node, weight in products_in(program).items()}
    names = [f"{_FIRST_INPUT}{number}" for number in range(len(program.graph_signature.user_inputs))]
    converted: Any = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False, input_names=names)
    # The quantiser and the profile know a product only by its name.
    for node in converted.model.graph:
        # It quotes the user's source files, with their paths.
        node.metadata_props.clear()
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            weight = node.inputs[1]
            if weight.producer() and weight.producer().op_type == "Transpose":
                weight = weight.producer().inputs[0]
            if weight.name in nodes:
                node.name = f"{node.name}<{nodes[weight.name]}>"
    converted.optimize()
    converted.save(folder / MODEL, external_data=True)


class Session:
    def __init__(self, folder: Path, profile: Path | None = None, model: bytes = b"") -> None:
        """`model` is another graph over the weights in `folder`."""
        runtime = library("onnxruntime", TELEMETRY_OFF)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
        # Its threads would otherwise go on spinning, and slow down whatever the program does next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        self._session = runtime.InferenceSession(model or folder / MODEL, options, ["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._limits = read_limits(folder)
        self._inputs = {
            given.name: int(given.name.removeprefix(_FIRST_INPUT)) for given in self._session.get_inputs()
        }

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        arrays = arrays_of(tensors, self._limits)
        outputs = self._session.run(None, {name: arrays[number] for name, number in self._inputs.items()})
        return list(map(torch.from_numpy, outputs))


class _Profiler(Session):
    def __init__(self, folder: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        super().__init__(folder, Path(self._scratch.name, "profile"))

    def read_times(self) -> None:
        """Do nothing, since ONNX Runtime keeps the times of every call."""

    def kernels(self) -> list[list[Kernel]]:
        with self._scratch:
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        calls: list[list[Kernel]] = [[]]
        # Events are listed as they end, so a call comes after its kernels.
        for event in events:
            if event["name"] == "model_run":
                calls.append([])
            elif event["name"].endswith("_kernel_time"):
                kind = event["args"]["op_name"]
                precision = "fp32" if re.search("MatMul|Gemm|Conv", kind) else ""
                precision = "int8" if re.search("Integer|QuantizeMatMul", kind) else precision
                calls[-1].append(Kernel(kind, precision, sources_of(event["name"]), event["dur"]))
        return calls[:-1]
