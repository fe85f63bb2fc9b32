import json
import random

import numpy as np
import pytest

from fusebench.custom_kernels.prints import parse_prints, read_prints, write_prints
from fusebench.direct import extract_prints
from fusebench.errors import InputError

SECTIONS = """\
host: starting
opType=Add, DumpHead: AIV-0, CoreType=AIV, block dim=2, total_block_num=2, block_remain_len=9, magic=5aa5bccd
CANN Version: 8.3, TimeStamp: 20250101
tile 0 of 1
DumpTensor: desc=5, addr=0, data_type=float16, position=UB, dump_size=4
[1.000000, -2.500000, 3.000000,
4.000000]
DumpTensor: desc=5, addr=100, data_type=float16, position=UB, dump_size=4
[[1.000000,nan],
[-inf,4.000000]]
opType=Add, DumpHead: AIV-1, CoreType=AIV, block dim=2
CANN Version: 8.3, TimeStamp: 20250101
DumpTensor: desc=5, addr=0, data_type=int64, position=GM, dump_size=3
shape is [2, 3], dumpSize is 3, data is not enough.
[[9007199254740993,2,3],
[-,-,-]]
完成
2026-01-01 00:00:00 [INFO]  Profiling running finished.
host: done
"""
PREFIXED = """\
[AIV Block 3] DumpTensor: position=UB, dump_size=64, data_type=bfloat16, desc=7, addr=0x40
shape is [2], dumpSize is 64, dumpSize is greater than shapeSize.
[0.500000,1.000000]
host: in between
[AIC Block 0/2] from the cube
[AIV Block 3] from the vector
"""


def tensors(prints):
    return {tensor.file_name: tensor.values for tensor in prints.tensors}


def test_text_and_tensors_are_sorted_by_core():
    prints = parse_prints(SECTIONS.split("\n"))
    assert (prints.text, prints.problems) == ({"aiv0": ["tile 0 of 1"], "aiv1": ["完成"]}, [])
    expected = {
        "aiv0_desc5_0.npy": np.array([1, -2.5, 3, 4], "float16"),
        "aiv0_desc5_1.npy": np.array([[1, np.nan], [-np.inf, 4]], "float16"),
        "aiv1_desc5_0.npy": np.array([2**53 + 1, 2, 3], "int64"),
    }
    assert tensors(prints).keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(tensors(prints)[name], values, strict=True)


def test_text_that_the_simulator_parts_from_its_cores_is_reported_and_never_given_to_one():
    """As in a published log of CANN 9.1's simulator: all the prefixes come first, and the texts later."""
    prints = parse_prints(["start", "[AIV Block 0/2] [AIV Block 1/2] host: synchronised", "first", "second"])
    assert (prints.text, prints.found) == ({}, True)
    [problem] = prints.problems
    assert problem.startswith("Line 2:") and "2 cores" in problem


def test_newer_releases_name_the_core_on_each_line():
    prints = parse_prints(PREFIXED.split("\n"))
    assert prints.text == {"aic0": ["from the cube"], "aiv3": ["from the vector"]}
    np.testing.assert_array_equal(tensors(prints)["aiv3_desc7_0.npy"], np.float32([0.5, 1]), strict=True)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("[1, 2,\nhost: hello\n3, 4]", "cut short"),
        ("[1, 2,", "cut short"),
        ("[1, 2, 3]", "3 values"),
        ("[1, 2, 3, ...]", "not a number"),
        ("[1, -, 3, 4]", "not a number"),
        ("[[1, 2, 3],\n[4]]", "rows differ"),
        ("[[1, 2], 3, 4]", "brackets"),
        ("[1, 2, 3, 400]", "not all int8"),
        ("[1, 2, 3, 4.5]", "not all int8"),
        ("[" * 5000 + "]" * 5000, "dimensions"),
    ],
)
def test_a_tensor_that_is_not_whole_is_reported_and_never_written(values, cause):
    head = "DumpTensor: desc=1, addr=0, data_type=int8, position=UB, dump_size=4"
    prints = parse_prints(f"{head}\n{values}\n{head}\n[1,2,3,4]".split("\n"))
    assert list(tensors(prints)) == ["core_desc1_1.npy"]
    [problem] = prints.problems
    assert problem.startswith("Line 1:") and cause in problem


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_log_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "log").write_bytes(SECTIONS.replace("\n", "\r\n").encode(encoding))
    prints = read_prints(tmp_path / "log")
    assert (prints.text["aiv1"], len(prints.tensors)) == (["完成"], 3)


def test_stray_bytes_in_a_log_cost_no_tensor(tmp_path):
    (tmp_path / "log").write_bytes(b"\xff\x81\x00\x9d\n" + SECTIONS.encode())
    assert len(read_prints(tmp_path / "log").tensors) == 3


def test_random_tensors_survive_printing_and_wrapping():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = (rng.integers(-800, 800, rng.integers(1, 5, rng.integers(1, 4))) / 8).astype("float32")
        pieces = json.dumps(values.tolist()).split(", ")
        body = "".join(piece + rng.choice([",", ", ", ",\n"]) for piece in pieces).rstrip(", \n")
        head = f"DumpTensor: desc=1, data_type=float32, dump_size={values.size}"
        [tensor] = parse_prints([head, *body.split("\n")]).tensors
        np.testing.assert_array_equal(tensor.values, values, strict=True)


def test_a_mangled_log_never_raises_or_writes_outside_its_folder(tmp_path):
    rng = random.Random(0)
    junk = [
        "[",
        "]",
        ",",
        "-",
        "\n",
        "../",
        "desc=../../x",
        "9" * 5000,
        "1e999",
        "\0",
        "²",
        "DumpTensor:",
        "[]",
    ]
    for trial in range(1500):
        text = SECTIONS + PREFIXED
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice([*junk, ""]) + text[at + rng.choice([0, 1, 9]) :]
        prints = parse_prints(text.split("\n"))
        assert len(tensors(prints)) == len(prints.tensors) <= text.count("DumpTensor:")
        assert all("/" not in name for name in [*tensors(prints), *prints.text])
        if trial % 50 == 0:
            json.dumps(write_prints(prints, tmp_path / "prints"), allow_nan=False)
    assert [path.name for path in tmp_path.iterdir()] == ["prints"]


def test_accuracy_checks_the_tensors_of_two_logs(tmp_path, cli):
    folders = []
    for name, value in (("good", "2.000000"), ("bad", "7.000000")):
        dump = "DumpTensor: desc={}, addr=0, data_type=float32, position=UB, dump_size=2\n[1.000000, {}]\n"
        (tmp_path / name).write_text("DumpHead: AIV-0\n" + dump.format(1, "2.000000") + dump.format(2, value))
        folders.append(extract_prints(tmp_path / name, None) / "prints")
    finished = cli("accuracy", *folders, "--json")
    assert finished.returncode == 3, finished.stderr
    assert sorted(tensor["status"] for tensor in json.loads(finished.stdout)["tensors"]) == ["FAIL", "PASS"]


def test_a_log_without_prints_says_what_was_looked_for(tmp_path):
    (tmp_path / "log").write_bytes(b"just the host \xff\xff\n")
    with pytest.raises(InputError, match="no kernel printed"):
        extract_prints(tmp_path / "log", None)
