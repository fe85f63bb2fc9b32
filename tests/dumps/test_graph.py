import random
import time
from contextlib import suppress

import pytest

from fusebench.dumps.graph import read_graph
from fusebench.dumps.graph_json import write_graph_json
from fusebench.errors import InputError
from tests.dumps.ge_files import desc, op, rewrite, text_to_binary, write_graph

FUSED = op(
    "层/fused",
    "AscBackend",
    ["a:b:1", "", "init:-1"],
    [desc([2, -1], "DT_BF16"), desc([], "DT_UNDEFINED", "FORMAT_RESERVED")],
    [desc([2, 4], layout="NHWC", origin=("relu", 1), origin_shape=[8], origin_format="ND")],
    _datadump_original_op_names=["add", "relu"],
    _datadump_original_op_types=["Add", "Relu"],
    index=0,
    alpha=0.5,
    note='a"\\\n层',
)


def json_of(path, folder):
    write_graph_json(path, folder / "converted.json")
    return (folder / "converted.json").read_text()


def by_name(graph):
    return {op.name: op for op in graph.ops}


@pytest.fixture
def text(tmp_path):
    return write_graph(tmp_path / "source.txt", [FUSED], [op("other", "Data")]).read_text()


def read(tmp_path, data):
    return read_graph(rewrite(tmp_path / "graph.txt", data if isinstance(data, bytes) else data.encode()))


def test_text_binary_and_json_give_one_view(tmp_path, text):
    graph = read(tmp_path, text)
    as_json = json_of(graph.path, tmp_path)
    assert graph.graphs == read(tmp_path, text_to_binary(text)).graphs == read(tmp_path, as_json).graphs
    fused, (output,) = by_name(graph)["层/fused"], by_name(graph)["层/fused"].outputs
    assert [entry.name for entry in graph.ops] == ["层/fused", "other"]
    assert fused.sources == (("a:b", 1), None)
    assert [(d.dtype, d.shape, d.unused) for d in fused.inputs] == [
        ("DT_BF16", (2, -1), False),
        ("DT_UNDEFINED", (), True),
    ]
    assert (output.origin, output.origin_shape, output.origin_layout) == (("relu", 1), (8,), "ND")
    assert (fused.original_names, fused.original_types) == (("add", "relu"), ("Add", "Relu"))
    assert [fused.attrs[key] for key in ("index", "alpha", "note")] == [0, 0.5, 'a"\\\n层']


def test_real_graphs_read_the_same_after_protobufs_own_parser_made_them_binary(corpus, tmp_path):
    for source in corpus.glob("ge_graph/*/*.txt"):
        (tmp_path / "graph.air").write_bytes(text_to_binary(source.read_text()))
        assert json_of(tmp_path / "graph.air", tmp_path) == json_of(source, tmp_path)


def test_the_real_atc_json_loads(corpus):
    graph = read_graph(corpus / "atc_json/sub_model_cann51/model.json")
    assert len(by_name(graph)) == 19
    assert by_name(graph)["scores_all"].outputs[0].shape == (1000, 80)
    assert by_name(graph)["BatchMultiClassNMS_1203"].sources[2:] == (None, None)
    assert by_name(graph)["Cast_1206"].sources == (("BatchMultiClassNMS_1203", 2),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "gbk"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_graph_saved_by_an_editor_reads_the_same(tmp_path, text, encoding, line_end):
    saved = f"# 注释\n{text}\n# end".replace("\n", line_end).encode(encoding)
    assert read(tmp_path, saved).graphs == read(tmp_path, text).graphs


def test_every_spelling_of_the_text_format_is_understood(tmp_path):
    spelt = """graph: < op { name: 'a' "b"; id: 0x10, output_desc { dtype: 2 shape { dim: [010, -1] } }
        attr { key: "f" value { f: 1.5f } } attr { key: "b" value { b: True } } } >"""
    (found,) = read(tmp_path, spelt).ops
    assert (found.name, found.outputs[0].dtype, found.outputs[0].shape) == ("ab", "DT_FLOAT16", (8, -1))
    assert found.attrs == {"f": 1.5, "b": True}


def test_fields_and_dtypes_of_a_newer_release_are_tolerated(tmp_path, caplog):
    newer = 'graph { op { name: "a" novel { name: "b" x { y: [1, 2] } } output_desc { dtype: DT_FLOAT2 } } }'
    (found,) = read(tmp_path, newer).ops
    assert (found.name, found.outputs[0].dtype) == ("a", "DT_FLOAT2")
    assert "novel" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "holds no GE graph"),
        ('ir_version: 6\ngraph { node { name: "a" } }', "holds no GE graph"),
        ('{"traceEvents": []}', "holds no GE graph"),
        ('graph {\n op {\n name: "a"\n', "line 3: .*truncated"),
        ('graph {\n op {\n name: "a', "line 3: .*missing ending quote"),
        ("graph {\n op { id: x } }", "line 2: .*integer"),
        ('graph { op { name: "\\q" } }', "invalid escape"),
        ("graph { } }", "line 1: .*got }"),
        ("a {" * 100_000, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ('{"graph": [', "not valid JSON"),
        ('{"graph": [{"op": [{"input": 3}]}]}', "not laid out"),
        (text_to_binary('graph { op { name: "abcdef" id: 1 } }')[:-4], "whole binary GE graph"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_graph_is_refused_with_its_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize("filler", [" ", "#\n", "# a\n\n", "a", '"a" ', "\\"])
def test_long_runs_of_one_thing_take_linear_time(tmp_path, filler):
    started = time.process_time()
    for start in ("graph {", "graph { name", "graph { name: ", 'graph { name: "', "graph { input: ["):
        with pytest.raises(InputError):
            read(tmp_path, start + filler * 50_000 + "?")
    assert time.process_time() - started < 20


@pytest.mark.parametrize("form", ["text", "binary", "json"])
def test_fuzzed_graphs_load_or_raise_an_input_error(tmp_path, text, form):
    as_json = json_of(tmp_path / "source.txt", tmp_path)
    original = {"text": text.encode(), "binary": text_to_binary(text), "json": as_json.encode()}[form]
    pieces = [b"", b"{", b"}", b'"', b"\\", b"[", b"null", b"-", b"9" * 30, b"\xff", b"\0", b"\x02", b"\x3a"]
    chance, loaded = random.Random(0), 0
    for _ in range(700):
        data = bytearray(original)
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 8])] = chance.choice([*pieces, chance.randbytes(1)])
        with suppress(InputError):
            loaded += bool(read(tmp_path, bytes(data)).graphs)
    assert 20 < loaded < 680
