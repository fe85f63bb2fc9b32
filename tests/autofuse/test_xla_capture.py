"""On real TensorFlow. All models share one worker, since importing it takes seconds."""

import base64
import json
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from fusebench.autofuse import xla_capture
from fusebench.autofuse.operators import WHOLE_MODEL
from fusebench.config.loading import config_from_data
from fusebench.errors import InputError
from tests.autofuse.ge_runs import prepared
from tests.conftest import require

MODELS = Path(__file__).with_name("tf_models.py")


def context_for(out, model):
    data = {"flow": "autofuse", "name": "test", "engine": "xla", "device": "cpu", "whole_model": True}
    return prepared(config_from_data(data | {"model": model}), out)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("tensorflow")


@pytest.fixture(scope="module")
def worker(files):
    require(find_spec("tensorflow"), "TensorFlow is not installed")
    context = context_for(files, {"factory": f"{MODELS}:noisy"})
    side = xla_capture.side_of(context, "files", "", folder=files)
    with ExitStack() as stack, xla_capture.WorkerPool(context, stack, "worker.log").lease() as started:
        started.load(replace(side, settings={"factory": f"{MODELS}:write_files"}))
        yield started


@pytest.fixture
def capture(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(xla_capture.WorkerPool, "lease", lambda self: nullcontext(worker))

    def run(factory=None, **model):
        context = context_for(tmp_path, model or {"factory": f"{MODELS}:{factory}"})
        return (*xla_capture.capture_groups(context), context.run_dir / "groups")

    return run


def test_a_group_is_saved_with_its_real_inputs_and_every_output_that_leaves_it(capture):
    (group, whole), dropped, folder = capture("branching")
    assert (group.operator.name, dropped) == ("autofuse_pointwise_0_Abs_AddV2_Mul_Cast", [])
    saved = {path.stem: np.load(path) for path in (folder / group.operator.name).glob("*.npy")}
    h = np.abs(np.arange(-8, 8)).reshape(4, 4) + 1
    assert sorted(saved) == ["input.0", "output.0", "output.1"]
    np.testing.assert_array_equal(saved["input.0"].ravel(), np.arange(-8, 8))
    np.testing.assert_array_equal([saved["output.0"], saved["output.1"]], [h, 2 * h * h])
    assert group.operator.nodes[0].tensor == "bfloat16[2,8]"
    assert (group.check.accuracy, whole.check.accuracy) == ("passed", "passed")
    assert group.compiled.fusions >= 1


def test_a_saved_model_runs_on_the_given_inputs_and_its_own_weights(capture, files, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([3, 0]))
    (group, _), _, folder = capture(saved_model=files / "saved", inputs={"ids": tmp_path / "ids.npy"})
    rows, shift, output = (
        np.load(folder / group.operator.name / f"{name}.npy") for name in ("input.0", "input.1", "output.0")
    )
    np.testing.assert_array_equal(rows, [[9, 10, 11], [0, 1, 2]])
    np.testing.assert_allclose(output, (rows + shift) ** 2, rtol=1e-6)


def test_a_saved_models_faults_name_the_key_to_set(capture, files, tmp_path):
    np.save(tmp_path / "ids.npy", np.zeros((2, 2), int))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for keys, message in [
        ({}, r"Set model\.inputs\.ids"),
        ({"signature": "serve"}, "The model has: serving_default"),
        ({"inputs": {"id": tmp_path / "ids.npy"}}, "only ids, shift"),
        ({"inputs": {"ids": tmp_path / "ids.npy"}}, r"int64 of shape \(2, 2\)"),
        ({"inputs": {"ids": tmp_path / "pickled.npy"}}, "pickled Python objects"),
        ({"saved_model": tmp_path}, "not a SavedModel"),
    ]:
        with pytest.raises(InputError, match=message):
            capture(**{"saved_model": files / "saved"} | keys)


def test_random_numbers_do_not_make_a_model_wrong(capture):
    groups, dropped, _ = capture("noisy")
    checks = {group.operator.name: group.check.accuracy for group in groups}
    assert (checks.pop(WHOLE_MODEL), set(checks.values()), dropped) == ("not_checked", {"passed"}, [])


def test_a_group_that_xla_does_not_fuse_is_not_timed(capture):
    groups, dropped, _ = capture("no_op_arithmetic")
    assert (groups, [finding.verdict for finding in dropped]) == ([], ["not_applied"] * 2)


def test_an_output_that_xla_changes_fails_its_check(capture, worker, monkeypatch):
    first_call = worker.first_call

    def spoil_the_fused_output(request, name, folder):
        first_call(request, name, folder)
        if name.endswith("autofuse_enabled"):
            np.save(f"{folder}/1.npy", 2 * np.load(f"{folder}/1.npy"))

    monkeypatch.setattr(worker, "first_call", spoil_the_fused_output)
    check = capture("branching")[0][0].check
    assert (check.accuracy, check.relative_l2) == ("failed", pytest.approx(1))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("nothing_to_fuse", "nothing to fuse"),
        ("training_step", "changes a variable"),
        ("compiled_inside", "jit_compile=True"),
    ],
)
def test_a_model_that_cannot_be_compared_is_refused(capture, factory, message):
    with pytest.raises(InputError, match=message):
        capture(factory)


def test_the_helper_adds_dumping_to_a_real_session_config(worker, files):
    rewrites = json.loads((files / "config.json").read_text())["graphOptions"]["rewriteOptions"]
    assert (rewrites["remapping"], rewrites["memoryOptimization"]) == ("OFF", "NO_MEM_OPT")
    (optimizer,) = rewrites["customOptimizers"]
    found = {
        name: base64.b64decode(parameter["s"]).decode() if "s" in parameter else parameter
        for name, parameter in optimizer["parameterMap"].items()
    }
    assert found == {
        "own": {"i": "1"},
        "use_off_line": {"b": True},
        "enable_dump": {"b": True},
        "enable_dump_debug": {"b": False},
        "dump_path": str(files / "dump"),
        "dump_mode": "all",
        "dump_step": "0",
    }
