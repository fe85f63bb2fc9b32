"""A subgraph, rewritten and fed as planned, must compute what its operator did in the model."""

import random
import shutil

import numpy as np
import pytest

from tests.autofuse.ge_runs import planned
from tests.autofuse.ge_standins import values
from tests.autofuse.ge_standins.site.standin_graphs import (
    AFTER,
    BEFORE,
    Loaded,
    Node,
    apply,
    compile_model,
    in_order,
)
from tests.dumps.ge_files import write_graph


def data(name, shape=(4, 8), dtype=np.float32):
    return Node(name, "Data", values(shape, dtype, seed=list(name.encode())))


def const(name, value, dtype=np.float32):
    return Node(name, "Const", np.asarray(value, dtype))


def replayed(folder, *groups, stages=True, weights=True):
    """For each group: how many tensors it is passed, or why it is refused."""
    nodes = []
    for group in groups:
        in_order(group[-1], nodes)
    names = compile_model(folder / "on", nodes, groups, weights)
    if not stages:
        (folder / "on/graphs" / AFTER).unlink()
    calls, skipped = planned(folder)
    for name, group in zip(names, groups, strict=True):
        if name in calls:
            graph, arrays = (
                Loaded(calls[name].subgraph),
                [np.load(given.path) for given in calls[name].inputs],
            )
            np.testing.assert_array_equal(graph.run(arrays), group[-1].value, strict=True)
            assert len(arrays) == len(graph.inputs) and graph.fuses(["reduce"])
    return [len(calls[name].inputs) if name in calls else skipped[name] for name in names]


def chain(first, *steps):
    """Each step is a name, a type, and what it reads besides the one before."""
    nodes = [first]
    for name, op_type, *others in steps:
        nodes.append(apply(name, op_type, nodes[-1], *others))
    return nodes[1:]


def test_tensors_of_one_shape_are_told_apart_when_names_give_another_order(tmp_path):
    x, y = data("x"), data("y")
    assert replayed(tmp_path, chain(x, ("z", "Abs"), ("b", "Sub", y), ("a", "Sub", x))) == [2]


def test_scalars_and_axes_become_constants_again(tmp_path):
    two = const("two", 2)
    steps = ("m", "ReduceMean", const("axes", [0, 1], np.int32)), ("a", "Add", two), ("b", "Mul", two)
    assert replayed(tmp_path, chain(data("x"), *steps, ("c", "Sub", data("scale", ())))) == [2]


def test_a_small_constant_that_the_operator_takes_is_restored_and_large_weights_are_fed(tmp_path):
    large = const("large", values((64, 64), np.float16), np.float16)
    steps = ("a", "Mul", const("half", 0.5, np.float16)), ("b", "Add", large)
    assert replayed(tmp_path, chain(data("x", (64, 64), np.float16), *steps)) == [2]


def test_an_input_that_another_fused_operator_makes_is_traced_through_it(tmp_path):
    x = data("x")
    first = chain(x, ("a", "Abs"), ("b", "Square"))
    assert replayed(tmp_path, first, chain(x, ("d", "Sub", first[-1]), ("c", "Mul", first[-1]))) == [1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_random_fusions_compute_what_they_did_in_the_model(tmp_path, seed):
    chance = random.Random(seed)
    pool = [data("x"), data("y"), data("row", (8,)), data("s", ()), const("c", 3), const("d", values((8,)))]
    names = chance.sample("efghijklmn", chance.randint(2, 6))
    group = chain(pool[0], *((name, chance.choice(["Sub", "Mul"]), chance.choice(pool)) for name in names))
    assert replayed(tmp_path, group) == [sum(tensor.type == "Data" for tensor in in_order(group[-1]))]


def test_a_constant_dumped_without_its_value_is_refused_with_the_remedy(tmp_path):
    (reason,) = replayed(tmp_path, chain(data("x"), ("a", "Abs"), ("b", "Add", const("c", 1))), weights=False)
    assert "reads c, a constant" in reason and "DUMP_GE_GRAPH=1" in reason


def test_axes_that_were_never_dumped_are_refused(tmp_path):
    axes = Node("axes", "Data", np.array([1], np.int32))
    (reason,) = replayed(tmp_path, chain(data("x"), ("a", "Abs"), ("m", "ReduceMean", axes)))
    assert "reads axes, which the fused operator does not take" in reason


def test_graphs_of_another_run_or_of_two_compilations_are_refused(tmp_path):
    def group(offset, name="a"):
        return chain(data("x"), (name, "Abs"), ("b", "Add", const("c", offset)))

    assert replayed(tmp_path, group(1)) == [1]
    graphs = tmp_path / "on/graphs"
    shutil.copy(graphs / AFTER, graphs / AFTER.replace("41", "51"))
    for other, cause in (
        (group(1), None),
        (group(2), "Two compilations"),
        (group(1, "q"), "a is not in the"),
    ):
        write_graph(graphs / BEFORE.replace("40", "50"), [tensor.op() for tensor in in_order(other[-1])])
        reasons = list(planned(tmp_path)[1].values())
        assert cause in reasons[0] if cause else reasons == []


def test_without_the_graph_from_before_fusion_a_lone_tensor_read_twice_still_replays(tmp_path):
    x = data("x")
    assert replayed(tmp_path, chain(x, ("a", "Abs"), ("b", "Add", x)), stages=False) == [1]


@pytest.mark.parametrize(
    "group",
    [
        chain(data("x"), ("a", "Abs"), ("b", "Add", const("c", 1))),
        chain(data("x"), ("a", "Mul", data("s", ())), ("b", "Add", const("c", 1))),
        chain(x := data("x"), ("a", "Sub", data("y")), ("b", "Mul", x)),
        chain(data("i", dtype=np.int32), ("a", "Abs"), ("b", "Sub", data("j", dtype=np.int32))),
    ],
    ids=["constant", "constant beside a scalar", "which is read twice", "integers"],
)
def test_without_the_graph_from_before_fusion_the_rest_is_refused_with_the_remedy(tmp_path, group):
    (reason,) = replayed(tmp_path, group, stages=False)
    assert "cannot be paired" in reason and "AutoFuser_AfterPatternFusion" in reason
