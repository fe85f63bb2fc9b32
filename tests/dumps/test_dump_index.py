import numpy as np
import pytest

from fusebench.dumps.dump_convert import convert_dumps
from fusebench.dumps.dump_index import index_dumps
from fusebench.dumps.dump_names import parse_dump_name
from fusebench.errors import InputError
from tests.dumps.ge_files import TIME_US, write_dump


def filled(value):
    return [np.full(2, value, np.float32)]


def firsts(executions):
    return [execution.outputs[0].load()[0] for execution in executions]


@pytest.mark.parametrize("form", ["dump", "expected"])
def test_twelve_inputs_come_in_numeric_order(corpus, form):
    case = corpus / "datadump/twelve_inputs"
    (execution,) = index_dumps(case / form).find("autofuse_fused_3_Concat")
    assert list(execution.inputs) == list(range(12))
    joined = np.concatenate([tensor.load() for tensor in execution.inputs.values()])
    np.testing.assert_array_equal(joined, execution.outputs[0].load())


@pytest.mark.parametrize("form", ["dump", "expected"])
def test_an_operator_is_found_by_its_name_in_the_graph(corpus, form):
    assert len(index_dumps(corpus / "datadump/mangled_name_workspace" / form).find("scope/a.b c/add")) == 1


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("Add.a.7.59.1000", ("a", 7, 1000)),
        ("Add.a.7.1000", ("a", 7, 1000)),
        ("Add.123.7.59.1000", ("123", 7, 1000)),
        ("Add.a.7.59.1000.4.1.0.0", ("a", 7, 1000)),
    ],
)
def test_old_new_and_ffts_names_are_understood(name, parts):
    parsed = parse_dump_name(name)
    assert (parsed.op_name, parsed.task, parsed.time_us) == parts


def test_names_that_mangle_alike_are_told_apart_by_the_header(tmp_path):
    write_dump(tmp_path, "Add", "a/b", [], filled(1))
    write_dump(tmp_path, "Add", "a_b", [], filled(2), task=2)
    assert [firsts(index_dumps(tmp_path).find(name)) for name in ("a/b", "a_b")] == [[1], [2]]


def test_iterations_stay_apart_in_one_folder_or_several(tmp_path):
    for step, folder in enumerate(["9", "9", "10"]):
        write_dump(
            tmp_path / "dump/20260106143000/3" / folder, "Add", "a", [], filled(step), time_us=TIME_US + step
        )
    convert_dumps(tmp_path / "dump", tmp_path / "npy")
    for form in ("dump", "npy"):
        found = index_dumps(tmp_path / form).find("a")
        assert firsts(found) == [0, 1, 2]
        assert [(execution.device, execution.iteration) for execution in found] == [(3, 9), (3, 9), (3, 10)]


def test_npy_files_converted_beside_their_dump_do_not_count_twice(tmp_path):
    write_dump(tmp_path, "Add", "a", [], filled(1))
    convert_dumps(tmp_path, tmp_path)
    (execution,) = index_dumps(tmp_path).executions
    assert execution.outputs[0].raw


def test_a_collectives_two_files_are_one_execution(tmp_path):
    write_dump(tmp_path, "HcomAllReduce", "sum", filled(1), [])
    write_dump(tmp_path, "HcomAllReduce", "sum", [], filled(8), time_us=TIME_US + 50)
    (execution,) = index_dumps(tmp_path).executions
    assert (execution.inputs[0].load()[0], execution.outputs[0].load()[0]) == (1, 8)


def test_framework_and_plain_names_are_indexed(tmp_path):
    (tmp_path / "sub").mkdir()
    names = [f"split.{index}.{TIME_US + time}" for time, index in enumerate([0, 1, 0, 1])]
    for name in [*names, "layer10", "layer2", "sub/layer2", "fc.input.0", "fc.output.1"]:
        np.save(tmp_path / f"{name}.npy", filled(1)[0])
    found = [(e.name, list(e.inputs), list(e.outputs)) for e in index_dumps(tmp_path).executions]
    plain = [(name, [], [0]) for name in ("layer2", "layer10", "sub/layer2")]
    assert found == [("fc", [0], [1]), *plain, ("split", [], [0, 1]), ("split", [], [0, 1])]


@pytest.mark.parametrize(
    ("form", "encoding"),
    [("{},{}\r\n", "utf-8-sig"), ('"{}";"{}"\r\n', "utf-16"), ("hash,name\n\n{} , {},,\n", "gbk")],
)
def test_a_mapping_saved_by_a_spreadsheet_still_maps(tmp_path, form, encoding):
    np.save(tmp_path / "42.output.0.npy", filled(1)[0])
    (tmp_path / "mapping.csv").write_bytes(form.format(42, "Add.层_a.1.2.3").encode(encoding))
    assert firsts(index_dumps(tmp_path).find("层/a")) == [1]


def test_a_hash_that_a_spreadsheet_rounded_is_reported(tmp_path, caplog):
    np.save(tmp_path / "12345678901234567890.output.0.npy", filled(1)[0])
    (tmp_path / "mapping.csv").write_text("1.23457E+19,Add.a.1.2.3\n")
    assert not index_dumps(tmp_path).find("a")
    assert "line 1: no hash" in caplog.text


def test_a_damaged_dump_is_set_aside_under_its_operators_name(tmp_path):
    write_dump(tmp_path, "Add", "a/bad", [], filled(1)).write_bytes(b"123")
    with pytest.raises(InputError, match="truncated"):
        index_dumps(tmp_path)
    write_dump(tmp_path, "Add", "good", [], filled(1))
    index = index_dumps(tmp_path)
    assert (len(index.executions), len(index.problems("a/bad")), index.problems("good")) == (1, 1, [])


def test_a_link_that_loops_is_followed_once(tmp_path):
    write_dump(tmp_path, "Add", "a", [], filled(1))
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(index_dumps(tmp_path).executions) == 1
