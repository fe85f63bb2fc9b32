"""`convert --format` beside the real msaccucmp, on each conversion of layouts that both have.

Its reader of headers is a library of CANN's, so here its converter is handed the tensors.
The corpus covers the headers.
"""

import pickle
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from fusebench.dumps.dump_convert import convert_dumps
from tests.autofuse.blocked import block
from tests.conftest import require
from tests.dumps.ge_files import Stored, write_dump

pytestmark = pytest.mark.slow

TOOL = Path(__file__).parents[2] / "build/mindstudio-probe/msprobe/msaccucmp/msaccucmp.py"
# For each target, the layouts from which msaccucmp has a converter.
SOURCES = {
    "NCHW": ("NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ", "NHWC", "HWCN"),
    "NHWC": ("NC1HWC0", "FRACTAL_NZ", "NCHW", "HWCN"),
    "HWCN": ("NC1HWC0", "FRACTAL_Z", "NHWC"),
    "NCDHW": ("NDC1HWC0",),
    "ND": ("FRACTAL_NZ", "NDC1HWC0"),
}
# With and without padding, in one block and in several.
SIZES = [
    {"N": 2, "C": 20, "D": 3, "H": 4, "W": 5},
    {"N": 32, "C": 16, "D": 1, "H": 3, "W": 2},
    {"N": 19, "C": 3, "D": 2, "H": 17, "W": 33},
]
CONVERT = """
import argparse, pickle, sys
from cmp_utils.constant.const_manager import DD
from conversion.shape_format_conversion import FormatConversionMain
from dump_parse.dump_data_object import DumpTensor
for target, out, name, layout, stored, shape in pickle.load(sys.stdin.buffer):
    options = dict(dump_version=2, output_file_type="npy", custom_script_path=None, format=target)
    converter = FormatConversionMain(argparse.Namespace(dump_path=out, output_path=out, **options))
    converter.manager.check_arguments_valid()
    form = DD.DT_FLOAT16, getattr(DD, "FORMAT_" + layout), list(stored.shape)
    tensor = DumpTensor(0, *form, stored.ravel(), original_shape=list(shape))
    converter._convert_format_for_one_tensor(tensor, 0, "output", name, "op")
"""


def test_this_file_lists_every_converter_of_msaccucmp_that_gives_a_plain_layout():
    require(TOOL.exists(), "msaccucmp is not installed: run `make msaccucmp`")
    converters = (TOOL.parent / "format_manager/builtin_format_convert").glob("convert_*.py")
    theirs = {tuple(path.stem.removeprefix("convert_").split("_to_")) for path in converters}
    ours = {(source, target) for target, sources in SOURCES.items() for source in sources}
    assert {pair for pair in theirs if pair[1] != "FRACTAL_Z"} == ours


def test_each_layout_converts_to_the_same_file(tmp_path):
    require(TOOL.exists(), "msaccucmp is not installed: run `make msaccucmp`")
    random, theirs, ours = np.random.default_rng(0), tmp_path / "theirs", tmp_path / "ours"
    jobs, expected = [], {}
    for target, sources in SOURCES.items():
        order = target.replace("ND", "NCDHW")
        for source, sizes in product(sources, SIZES):
            array = random.normal(size=[sizes[axis] for axis in order]).astype(np.float16)
            if sorted(source) == sorted(order):
                stored = array.transpose([order.index(axis) for axis in source])
            else:
                stored = np.nan_to_num(block(array, order, source, c0=16, n0=16))
            name = f"{source}_to_{target}_{len(jobs)}"
            dump = write_dump(tmp_path / target, "Op", name, [], [Stored(stored, source, array.shape)])
            jobs.append((target, str(theirs), dump.name, source, stored, array.shape))
            expected[dump.name] = array
        assert not convert_dumps(tmp_path / target, ours, target).failures
    theirs.mkdir(mode=0o750)
    subprocess.run([sys.executable, "-c", CONVERT], input=pickle.dumps(jobs), cwd=TOOL.parent, check=True)
    for name, array in expected.items():
        (our_file,), (their_file,) = ours.glob(f"{name}*.npy"), theirs.glob(f"{name}*.npy")
        np.testing.assert_array_equal(np.load(our_file), array, name)
        if name.startswith("Op.FRACTAL_NZ"):
            # msaccucmp merges the leading axes, and logs an error about that shape.
            np.testing.assert_array_equal(np.load(their_file), array.reshape(-1, *array.shape[-2:]), name)
        else:
            np.testing.assert_array_equal(np.load(their_file), array, name, strict=True)
            assert our_file.name == their_file.name
