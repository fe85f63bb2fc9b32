"""Run the model in OpenVINO, with its precision and its threads set."""

import threading
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.engines import Engine, run_in
from ..runtime.fingerprint import processor
from ..runtime.handle import Handle
from ..runtime.kernel_times import Kernel
from ..runtime.programs import arrays_of, library, products_in, read_limits, write_limits
from ..runtime.shapes import Form, shapes_at
from ..runtime.unsupported import Unsupported

MODEL = "model.xml"
TELEMETRY_OFF = "OPENVINO_TELEMETRY_OPTOUT"
_PRECISIONS = {"f32": "fp32", "bf16": "bf16", "i8": "int8", "u8": "int8"}
_PRODUCTS = ("FullyConnected", "Convolution", "MatMul")


def apply(module: nn.Module, forms: Sequence[Form], dtype: str, int8: bool = False, **files: Path) -> Handle:
    return run_in(engine_for(dtype, int8), module, forms, files)


def engine_for(dtype: str, int8: bool = False) -> Engine:
    if dtype == "bf16" and "BF16" not in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise Unsupported("this processor has no bf16 instructions, and OpenVINO would compute in fp32")
    return Engine(
        "openvino",
        _convert,
        partial(_Session, dtype),
        partial(_Profiler, dtype),
        # Without VNNI, sums of int8 products can saturate.
        tied_to=repr(processor()) if int8 else "",
        building_again="converts it again" + ", without int8, which needs a new tuning" * int8,
        remedy="It needs a model that torch can export.",
        drops_nan=int8,
    )


@cache
def core() -> Any:
    return library("openvino", TELEMETRY_OFF).Core()


def save(model: Any, folder: Path) -> None:
    library("openvino", TELEMETRY_OFF).save_model(model, folder / MODEL, compress_to_fp16=False)


def source_of(name: str) -> str:
    """Return the exported program's node that one of OpenVINO's comes from."""
    return name.partition("/")[0]


def _convert(program: Any, folder: Path) -> None:
    write_limits(program, folder)
    model = library("openvino", TELEMETRY_OFF).convert_model(program)
    if len(model.inputs) != len(program.graph_signature.user_inputs):
        raise Unsupported("OpenVINO drops one of its inputs")
    _name_folded_products(program, model)
    save(model, folder)


def _name_folded_products(program: Any, model: Any) -> None:
    """Folding a norm into a product renames it, and the quantiser and the profile go by its name."""
    products = products_in(program)
    before = {
        user.name: node.name for node in program.graph.nodes if node.name in products for user in node.users
    }
    for node in model.get_ops():
        name = node.get_friendly_name()
        if node.get_type_name().endswith(_PRODUCTS) and source_of(name) not in products:
            for reader in node.output(0).get_target_inputs():
                if source := before.get(source_of(reader.get_node().get_friendly_name())):
                    node.set_friendly_name(f"{source}/{name}")


class _Session:
    _counts_time = False

    def __init__(self, dtype: str, folder: Path, form: Form) -> None:
        self._limits, self._requests = read_limits(folder), threading.local()
        model = core().read_model(folder / MODEL)
        settings = {
            "INFERENCE_PRECISION_HINT": {"fp32": "f32"}.get(dtype, dtype),
            # It would otherwise quantise the inputs of some layers by itself.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "NUM_STREAMS": 1,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": self._counts_time,
        }
        self._models = {False: core().compile_model(model, "CPU", settings)}
        self._usual: list[list[int]] | None = None
        # Code for fixed sizes is quicker, so traffic of one shape gets its own.
        if form["seen"] and all(low == high for low, high in form["seen"].values()):
            self._usual = shapes_at(form, {name: low for name, (low, _) in form["seen"].items()})
            model.reshape(dict(enumerate(self._usual)))
            self._models[True] = core().compile_model(model, "CPU", settings)

    def _request(self, tensors: list[Tensor]) -> Any:
        """A request serves one call at a time, so each thread has its own."""
        is_usual = self._usual == [list(tensor.shape) for tensor in tensors]
        requests = vars(self._requests)
        if (key := str(is_usual)) not in requests:
            requests[key] = self._models[is_usual].create_infer_request()
        return requests[key]

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        request = self._request(tensors)
        request.infer(arrays_of(tensors, self._limits), share_inputs=True, share_outputs=True)
        # The next call writes over the request's own memory.
        return [torch.from_numpy(output.data.copy()) for output in request.output_tensors]


class _Profiler(_Session):
    _counts_time = True

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._latest: Any = None
        self._readings: list[tuple[Any, list[Any]]] = []

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        self._latest = self._request(tensors)
        return super().__call__(tensors)

    def read_times(self) -> None:
        self._readings.append((self._latest, self._latest.profiling_info))

    def kernels(self) -> list[list[Kernel]]:
        """OpenVINO gives each node's mean over all calls so far, so one call's time is a difference."""
        nodes = {
            node.get_friendly_name(): node.get_rt_info()
            for model in self._models.values()
            for node in model.get_runtime_model().get_ops()
        }
        calls, totals_us, found = Counter[int](), dict[tuple[int, str], float](), []
        for request, reading in self._readings:
            calls[id(request)] += 1
            found.append(kernels := list[Kernel]())
            for node in reading:
                key = id(request), node.node_name
                total_us = 1e6 * node.real_time.total_seconds() * calls[id(request)]
                if total_us > totals_us.get(key, 0):
                    kernels.append(_kernel(node, nodes.get(node.node_name), total_us - totals_us.get(key, 0)))
                    totals_us[key] = total_us
        return found


def _kernel(node: Any, about: Any, us: float) -> Kernel:
    names = [node.node_name, *(about["originalLayersNames"].astype(str).split(",") if about else ())]
    kind = next((kind for kind in _PRODUCTS if node.node_type.startswith(kind)), "")
    precision = _PRECISIONS.get(node.exec_type.rpartition("_")[2].lower(), "") if kind else ""
    return Kernel(kind or node.node_type, precision, frozenset(map(source_of, names)), us)
