"""What a kernel is for, in the words that its user would use."""

import re

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.tables import Array, Table, mapped, op_keys

CAST = "aten::_to_copy"
# Ascend's types and aten's names of what a compiler can merge: work on each element, sums and copies.
_LIGHT = re.compile(
    r"(inplace)?(adds?|r?subs?|muls?|(real|true_?)?divs?|addcmul|addcdiv|axpy|addn|lerp|neg|abs|pows?|square|r?sqrt|"
    r"reciprocal|exp|expm1|log|log1p|sin|cos|tanh|erf|sigmoid|silu|swish|mish|(leaky_?)?relu6?|hard(swish|sigmoid|tanh)|"
    r"(fast)?gelu|softplus|threshold|clamp(_min|_max)?|clipbyvalue|m(ax|in)imum|where|masked_?fill|"
    r"eq|ne|lt|le|gt|ge|(not)?equal|less(equal)?|greater(equal)?|logical_?(not|and|or)|(native_)?dropout(domask)?|"
    r"(reduce)?(sum|mean|max|min)d?|_?(log_?)?softmax|(native_|cudnn_|miopen_)?(layer|batch|group|rms)_?norm|"
    r"cat|concatd?|(strided)?sliced?|copy|clone|contiguous|tensormove|transposed?|broadcastto|"
    r"cast|to|_to_copy|type_as)(v\d)?(grad|_backward(_data)?)?(v\d)?d?"
)
_ATEN_KERNEL = re.compile(r"at::native::\w*(elementwise|reduce)_kernel<")
_FUNCTOR = re.compile(r"\w*(Functor|Ops|_kernel_(cuda|impl)|launch_)\w*")


def labels_of(kernels: Table, platform: str) -> Array:
    """Label each kernel by its type on an NPU. On a GPU, whose names say little, use its operator."""
    labels = np.asarray(op_keys(kernels), object)
    if platform == "npu":
        return labels
    # An annotation or an autograd node is around many kernels, and says nothing of one.
    owned = mapped(kernels.operator, lambda name: bool(re.fullmatch(r"\w+::\w+", name)), bool)
    labels = np.where(owned, np.asarray(kernels.operator, object), mapped(labels, _by_functor))
    return np.where((labels == "aten::copy_") & mapped(kernels["dtypes"], _differ, bool), CAST, labels)


def _by_functor(name: str) -> str:
    """Label a PyTorch kernel by its template arguments.

    PyTorch's kernels share a few templates, and only their arguments tell them apart.
    """
    template, functors = _ATEN_KERNEL.search(name), [found[0] for found in _FUNCTOR.finditer(name)]
    return f"{template[1]} {functors[-1] if functors else 'kernel'}" if template else name


def _differ(dtypes: str) -> bool:
    pair = dtypes.split(";")[:2]
    return len(set(pair)) == 2 and "Scalar" not in pair


def bare(label: str) -> str:
    return names.guessed_type(label).lower().rstrip("_")


def is_light(label: str) -> bool:
    """Tell whether a kernel is known to be simple.

    An unknown one may be a product, a sort or fused already.
    """
    return bool(_LIGHT.fullmatch(bare(label))) or label.startswith(("elementwise ", "reduce "))


def dimensions(shapes: str) -> list[tuple[int, ...]]:
    """Return each input's dimensions, or none where it is a scalar or was not recorded."""
    return [
        tuple(map(int, shape.split(","))) if re.fullmatch(r"\d{1,12}(,\d{1,12}){0,15}", shape) else ()
        for shape in shapes.split(";")
    ]
