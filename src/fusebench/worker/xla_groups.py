"""Finds the groups of a TensorFlow graph that a compiler could fuse. It needs no TensorFlow itself."""

from collections.abc import Sequence
from dataclasses import dataclass

POINTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd Cast Ceil ClipByValue Cos Cosh Div
    DivNoNan Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual IsFinite IsInf IsNan
    LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg
    NotEqual Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Square SquaredDifference Sub Tan Tanh Xdivy Xlogy
    EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    {"All", "Any", "BiasAddGrad", "LogSoftmax", "Max", "Mean", "Min", "Prod", "Softmax", "Sum"}
)
# They join a group but do no arithmetic, so they do not make one.
VIEWS = frozenset({"BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"})
_MAX_NAME_CHARS = 100


@dataclass(frozen=True)
class XlaNode:
    name: str
    type: str
    producers: Sequence[str]
    """The nodes whose values it reads."""
    varies: bool = True
    """False when its value follows from weights and shapes alone."""


def find_groups(nodes: Sequence[XlaNode]) -> list[list[XlaNode]]:
    """Find connected runs of two or more pointwise or reducing operators in topologically sorted `nodes`.

    A node's level is the most unfusable operators on any path to it. Only nodes of one level are joined,
    so no path leaves a group and comes back, and each group can run as one operator.
    """
    level: dict[str, int] = {}
    leader: dict[str, str] = {}

    def find(name: str) -> str:
        while leader[name] != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    for node in nodes:
        if not node.varies:
            continue
        fusable = node.type in POINTWISE or node.type in REDUCTIONS or node.type in VIEWS
        level[node.name] = max((level.get(name, 0) for name in node.producers), default=0) + (not fusable)
        if fusable:
            leader[node.name] = node.name
            for name in node.producers:
                if name in leader and level[name] == level[node.name]:
                    leader[find(name)] = find(node.name)
    groups: dict[str, list[XlaNode]] = {}
    for node in nodes:
        if node.name in leader:
            groups.setdefault(find(node.name), []).append(node)
    return [group for group in groups.values() if sum(node.type not in VIEWS for node in group) > 1]


def group_name(number: int, group: Sequence[XlaNode]) -> str:
    """Name a group as Ascend does, such as autofuse_pointwise_0_Abs_Add."""
    kind = "reduce" if any(node.type in REDUCTIONS for node in group) else "pointwise"
    types = dict.fromkeys(node.type for node in group if node.type not in VIEWS)
    return f"autofuse_{kind}_{number}_{'_'.join(types)}"[:_MAX_NAME_CHARS]
