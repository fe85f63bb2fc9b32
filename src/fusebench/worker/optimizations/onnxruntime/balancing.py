"""Evens out the input of each matrix product, since ONNX Runtime rounds all of it with one scale.

Outlying channels are moved to the weight, as in Xiao et al., "SmoothQuant" (2023). Each token is then divided
by its own largest value, and the product is multiplied by it. In exact arithmetic neither changes the result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array
from torch import Tensor

from ..finding.rounding import Rounding

_LAST_AXIS, _TINY = "balancing/axis", "balancing/tiny"


def products_by_input(model: Any, is_wanted: Callable[[str], bool]) -> dict[str, list[Any]]:
    """Return the products with a constant matrix, whose name is wanted."""
    matrices = {constant.name for constant in model.graph.initializer if len(constant.dims) == 2}
    products = defaultdict(list)
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices and is_wanted(node.name):
            products[node.input[0]].append(node)
    return dict(products)


def balance(
    model: Any, products: Mapping[str, Sequence[Any]], peaks: Mapping[str, Tensor], rounding: Rounding
) -> None:
    """Change `model` in place. `peaks` has the largest value of each channel of each product's input."""
    graph, added = model.graph, []
    constants = {constant.name: constant for constant in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    graph.initializer.append(from_array(np.array([-1]), _LAST_AXIS))
    graph.initializer.append(from_array(np.array(np.finfo(np.float32).tiny), _TINY))
    for given, nodes in products.items():
        weights, smoothed = [constants[node.input[1]] for node in nodes], given
        steps = []
        # A weight that has another reader must stay as it is.
        if all(readers[weight.name] == 1 for weight in weights):
            graph.initializer.append(from_array(_smooth(weights, peaks[given], rounding), f"{given}/scales"))
            steps.append(("Mul", [given, f"{given}/scales"], smoothed := f"{given}/smoothed"))
        steps += [
            ("Abs", [smoothed], f"{given}/sizes"),
            ("ReduceMax", [f"{given}/sizes", _LAST_AXIS], f"{given}/largest"),
            # The maximum and the rounding both drop a NaN, and a sum keeps it.
            ("ReduceSum", [f"{given}/sizes", _LAST_AXIS], f"{given}/sum"),
            ("Sub", [f"{given}/sum", f"{given}/sum"], f"{given}/zero"),
            ("Sum", [f"{given}/largest", f"{given}/zero", _TINY], f"{given}/step"),
            ("Div", [smoothed, f"{given}/step"], f"{given}/balanced"),
        ]
        # With the products' names, the profile counts these steps in their layers' time.
        owners = "".join(node.name for node in nodes)
        added += [make_node(kind, inputs, [output], output + owners) for kind, inputs, output in steps]
        for node in nodes:
            result, node.output[0] = node.output[0], f"{node.output[0]}/unscaled"
            node.input[0] = f"{given}/balanced"
            added.append(make_node("Mul", [node.output[0], f"{given}/step"], [result], f"{node.name}/scaled"))
    graph.node.extend(added)


def _smooth(weights: Sequence[onnx.TensorProto], peaks: Tensor, rounding: Rounding) -> Any:
    """Scale the weights in place, and return the factors for their common input."""
    weight_peaks = np.max([np.abs(to_array(weight)).max(1) for weight in weights], 0)
    divisors = rounding.divisors(peaks, torch.from_numpy(weight_peaks)).numpy()
    for weight in weights:
        weight.CopyFrom(from_array(to_array(weight) * divisors[:, None], weight.name))
    return 1 / divisors
