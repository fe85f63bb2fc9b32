from types import SimpleNamespace

import numpy as np
import pytest

from fusebench.autofuse.ge_accuracy import check_outputs
from fusebench.autofuse.ge_plan import Material
from fusebench.config.accuracy import Thresholds
from tests.dumps.ge_files import op, write_dump, write_graph

X = np.random.default_rng(0).normal(size=(4, 50))


@pytest.mark.parametrize(
    ("off", "on", "accuracy", "words"),
    [
        ((X, X**2), (X, X**2), "passed", ""),
        ((X, X**2), (1.03 * X, (1.03 * X) ** 2), "not_checked", "so may its inputs"),
        ((X, X**2), (1.03 * X, 2 * X**2), "failed", "differs from the unfused"),
        ((X, X * np.nan), (X, X * np.nan), "not_checked", "NaN"),
        ((X, X * np.inf), (X, X * np.inf), "not_checked", "only Inf"),
        ((X, X[:0]), (X, X[:0]), "not_checked", "no output with values"),
        ((X, X), (X, X, 9 * X), "not_checked", "Output 1 was not compared"),
    ],
    ids=["same", "inherited", "grown", "nan", "inf", "empty", "partly_compared"],
)
def test_an_operator_is_passed_or_failed_only_on_evidence(tmp_path, off, on, accuracy, words):
    graph = write_graph(tmp_path / "graph.txt", [op("fused", "AscBackend")])
    for side, (given, *outputs) in (("off", off), ("on", on)):
        write_dump(tmp_path / side, "AscBackend", "fused", [given], outputs)
    context = SimpleNamespace(config=SimpleNamespace(accuracy=Thresholds()), add_note=print)
    sides = (Material([graph], tmp_path, tmp_path / side) for side in ("off", "on"))
    check = check_outputs(context, *sides, ["fused"])["fused"]
    assert check.accuracy == accuracy
    assert words in check.reason
