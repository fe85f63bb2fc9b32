import numpy as np
import pytest

from fusebench.dumps.dump_convert import convert_dumps
from fusebench.errors import InputError
from tests.autofuse.ge_runs import planned
from tests.autofuse.ge_standins import ABS_ADD, GRAPH, MODEL, REDUCE, Fused, plant, values
from tests.autofuse.ge_standins.site.standin_graphs import BEFORE
from tests.dumps.ge_files import desc, op, write_graph


def write_subgraph(machine, name, ports, **options):
    """For a user who has no graph from before fusion."""
    data = [op(f"in{at}", "Data", [], [port], [port], index=at) for at, port in enumerate(ports)]
    (machine / "on/graphs" / BEFORE).unlink()
    path = machine / "on/subgraphs" / f"{name}_origin_subgraph.air"
    write_graph(path, [*data[::-1], op("add", "Add", ["in0:0"])], **{"binary": True} | options)


def test_msaccucmps_scalars_and_empty_tensors_get_their_true_shape_and_type(tmp_path):
    plant(tmp_path, [Fused("autofuse_0", [np.float32(2).reshape(()), np.zeros((0, 3), np.int32)])])
    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    np.save(next((tmp_path / "npy").glob("*.input.0.npy")), np.float32([2]))
    np.save(next((tmp_path / "npy").glob("*.input.1.npy")), np.zeros((0, 3)))
    inputs = planned(tmp_path, dump_path=tmp_path / "npy")[0]["autofuse_0"].inputs
    assert [(given.shape, np.load(given.path).dtype) for given in inputs] == [
        ((), np.float32),
        ((0, 3), np.int32),
    ]


def test_the_corpus_dump_and_the_vendors_npy_of_it_give_the_same_call(tmp_path, corpus):
    sample = corpus / "datadump/abs_add_fp16"
    expected = [np.load(path) for path in sorted(sample.glob("expected/*.input.*.npy"))]
    plant(tmp_path, [Fused(ABS_ADD.name, expected)])
    for folder in ("dump", "expected"):
        inputs = planned(tmp_path, dump_path=sample / folder)[0][ABS_ADD.name].inputs
        assert [np.load(given.path).tobytes() for given in inputs] == [array.tobytes() for array in expected]


def test_an_unconnected_optional_input_is_passed_over(tmp_path):
    declared = [desc([2, 3]), desc([], "DT_UNDEFINED", "FORMAT_RESERVED"), desc([4])]
    plant(tmp_path, [Fused("autofuse_0", [values((2, 3)), values((4,))], declared=declared)])
    assert [given.shape for given in planned(tmp_path)[0]["autofuse_0"].inputs] == [(2, 3), (4,)]


def test_inputs_follow_the_subgraphs_order_where_types_and_shapes_settle_it(tmp_path):
    plant(tmp_path, [Fused("autofuse_0", [values((2, 3)), values((4,))])])
    write_subgraph(tmp_path, "autofuse_0", [desc([4]), desc([-1, 3])])
    assert [given.shape for given in planned(tmp_path)[0]["autofuse_0"].inputs] == [(4,), (2, 3)]


@pytest.mark.parametrize(
    "ports",
    [
        [desc([4]), desc([2, 3]), desc([2, 3]), desc([2, 3])],
        [desc([2, 3])],
        [desc([2, 3], "DT_INT32"), desc([2, 3]), desc([4])],
    ],
)
def test_inputs_that_cannot_be_paired_with_the_subgraphs_are_not_guessed(tmp_path, ports):
    plant(tmp_path, [Fused("autofuse_0", [values((2, 3)), values((2, 3), seed=1), values((4,))])])
    write_subgraph(tmp_path, "autofuse_0", ports)
    assert "cannot be paired" in planned(tmp_path)[1]["autofuse_0"]


def test_a_text_or_damaged_subgraph_costs_only_its_operator(tmp_path):
    plant(tmp_path, MODEL)
    write_subgraph(tmp_path, ABS_ADD.name, [desc([4, 8], "DT_FLOAT16")] * 2, binary=False)
    damaged = tmp_path / "on/subgraphs" / f"{REDUCE.name}_origin_subgraph.air"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    calls, skipped = planned(tmp_path)
    assert len(calls) == 1
    assert "loads only binary" in skipped[ABS_ADD.name]
    assert damaged.name in skipped[REDUCE.name]


def test_an_operator_without_a_dump_is_set_aside(tmp_path):
    plant(tmp_path, MODEL)
    next((tmp_path / "on/dump").glob("*Abs_Add*")).unlink()
    assert "no dump" in planned(tmp_path)[1][ABS_ADD.name]


def test_a_name_with_two_meanings_in_a_folder_of_graphs_is_not_replayed(tmp_path):
    plant(tmp_path, MODEL)
    other = op(ABS_ADD.name, "AscBackend", ["x:0"], [desc([7])])
    write_graph(tmp_path / "on/graphs/pid_2/ge_proto_00000001_graph_2_Build.txt", [other])
    calls, skipped = planned(tmp_path, whole_graph=tmp_path / "on/graphs")
    assert len(calls) == 2
    assert "Two graphs" in skipped[ABS_ADD.name]


def test_a_name_in_the_graph_cannot_reach_outside_the_folders(tmp_path):
    plant(tmp_path, [ABS_ADD, Fused("../outside")])
    assert (tmp_path / "on/outside_origin_subgraph.air").exists()
    assert "no subgraph file" in planned(tmp_path)[1]["../outside"]


def test_patterns_choose_operators_and_one_that_matches_nothing_is_refused(tmp_path):
    plant(tmp_path, MODEL)
    calls, skipped = planned(tmp_path, operators=["*_reduce_*"])
    assert (list(calls), skipped) == ([REDUCE.name], {})
    with pytest.raises(InputError, match=f"Did you mean '{ABS_ADD.name}'"):
        planned(tmp_path, operators=["autofuse_pointwise_0_Abs_Ad"])


def test_dumps_without_inputs_name_the_dump_mode(tmp_path):
    plant(tmp_path, MODEL)
    convert_dumps(tmp_path / "on/dump", tmp_path / "npy")
    for path in (tmp_path / "npy").glob("*.input.*"):
        path.unlink()
    with pytest.raises(InputError, match="dump_mode 'all'"):
        planned(tmp_path, dump_path=tmp_path / "npy")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_graph_saved_again_by_an_editor_gives_the_same_plan(tmp_path, encoding, newline):
    plant(tmp_path, MODEL)
    expected, graph = planned(tmp_path), tmp_path / "on/graphs" / GRAPH
    graph.write_text(graph.read_text(), encoding=encoding, newline=newline)
    assert planned(tmp_path) == expected
