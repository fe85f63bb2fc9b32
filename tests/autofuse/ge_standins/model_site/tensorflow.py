"""TensorFlow 2.6.5 on an NPU, as far as a script can tell: a function is traced once, and then run by GE.

Nodes have TensorFlow's names and GE's types.
"""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import npu_device
import numpy as np
from standin_graphs import Node, apply

__version__ = "2.6.5"
float32 = np.float32
_used = Counter()


def _unique(name):
    _used[name] += 1
    return name if _used[name] == 1 else f"{name}_{_used[name] - 1}"


def _apply(name, op_type, *operands):
    name = _unique(name)
    reads = [
        operand.node if isinstance(operand, Tensor) else Node(f"{name}/y", "Const", np.array(operand))
        for operand in operands
    ]
    return Tensor(apply(name, op_type, *reads))


class Tensor:
    def __init__(self, node):
        self.node = node

    def __add__(self, other):
        return _apply("add", "AddV2", self, other if isinstance(other, Tensor) else float32(other))

    def __mul__(self, other):
        return _apply("mul", "Mul", self, other if isinstance(other, Tensor) else float32(other))


def constant(value, dtype):
    return Tensor(Node(_unique("Const"), "Const", np.asarray(value, dtype)))


def reduce_mean(x, axis, keepdims):
    assert keepdims
    return _apply("Mean", "ReduceMean", x, np.int32(axis))


abs, matmul, sigmoid, square = (
    partial(_apply, name, name) for name in ("Abs", "MatMul", "Sigmoid", "Square")
)
math = SimpleNamespace(rsqrt=partial(_apply, "Rsqrt", "Rsqrt"))


def function(python_function, autograph=True):
    def call(x):
        npu_device.run_iteration(lambda: python_function(Tensor(Node("x", "Data", x))).node)
        return SimpleNamespace(numpy=lambda: None)

    return call
