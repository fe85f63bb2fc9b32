"""Replays one saved TensorFlow graph on its saved inputs, with XLA off or on. `build` is a factory."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .errors import WorkloadError

GRAPH = "graph.pb"
SIGNATURE = "signature.json"


@cache
def tensorflow_on(device: str) -> Any:
    """Import TensorFlow so that it sees no GPU but the one that `device` names."""
    try:
        import tensorflow as tf
    except ImportError as error:
        raise WorkloadError(
            f"TensorFlow cannot be imported ({error}). Run `pip install '.[tf]'` in fusebench's source "
            "folder, or set 'python' to an interpreter that has it."
        ) from None
    gpus = []
    if device != "cpu":
        index = int(device.partition(":")[2])
        gpus = tf.config.list_physical_devices("GPU")[index : index + 1]
        if not gpus:
            raise WorkloadError(f"TensorFlow does not see {device}. Install tensorflow[and-cuda].")
    tf.config.set_visible_devices(gpus, "GPU")
    return tf


def build(device: str, folder: str, on: str, jit: bool, hlo: str | None = None) -> Callable[[], object]:
    """Build a replay. `on` is the real device, since the worker's own backend for a GPU would need torch."""
    tf = tensorflow_on(on)
    signature = json.loads((Path(folder) / SIGNATURE).read_text())
    graph = tf.compat.v1.GraphDef.FromString((Path(folder) / GRAPH).read_bytes())
    names = [entry["name"] for entry in signature["inputs"]]
    # The feeds take their place, and the XLA of TensorFlow 2.17 refuses even one that is unused.
    for placeholder in [node for node in graph.node if node.op == "Placeholder"]:
        graph.node.remove(placeholder)

    def call(*values: Any) -> Any:
        feeds = dict(zip(names, values, strict=True))
        return tf.graph_util.import_graph_def(graph, feeds, signature["outputs"], name="")

    function = tf.function(call, jit_compile=jit, autograph=False)
    values = _inputs(folder, on)
    if hlo:
        Path(hlo).write_text(function.experimental_get_compiler_ir(*values)(stage="optimized_hlo"))
    # This skips the search for a matching trace, which both sides would pay for on every call.
    concrete = function.get_concrete_function(*values)

    def step() -> object:
        outputs = concrete(*values)
        if on != "cpu":
            tf.test.experimental.sync_devices()
        return outputs

    return step


@cache
def _inputs(folder: str, on: str) -> list[Any]:
    """Load the inputs once for both sides, so that neither has better-placed memory."""
    import numpy as np

    tf = tensorflow_on(on)
    values = []
    for index, entry in enumerate(json.loads((Path(folder) / SIGNATURE).read_text())["inputs"]):
        array = np.load(Path(folder) / f"input.{index}.npy", allow_pickle=False)
        values.append(tf.identity(array.astype(tf.as_dtype(entry["dtype"]).as_numpy_dtype)))
    return values
