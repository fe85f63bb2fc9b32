import ast
import sys
from pathlib import Path

import pytest

from fusebench.autofuse import ge_capture
from fusebench.autofuse.flags import with_flag
from fusebench.autofuse.operators import ENABLED
from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.errors import FusebenchError, InputError
from fusebench.worker import fusebench_dump, ge_replay
from tests.autofuse import ge_standins as standins
from tests.autofuse.ge_runs import prepared, use


@pytest.fixture
def setting_with(tmp_path, corpus, monkeypatch):
    def make(*changes, script=None, **machine):
        env, overrides = standins.ge_machine(tmp_path, corpus, **machine)
        use(monkeypatch, env)
        if script:
            (tmp_path / "script.py").write_text(script)
            overrides.append(f"capture.script={tmp_path / 'script.py'}")
        return prepared(load_config("tf-autofuse-ge", [*overrides, *changes]), tmp_path / "runs")

    return make


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("", "--on=true"),
        ("--a=1;--b=x,y", "--a=1;--b=x,y;--on=true"),
        (" --on=false ; --only=1;", "--only=1;--on=true"),
    ],
)
def test_a_flag_is_added_to_the_users_own(typed, expected):
    assert with_flag({"FLAGS": typed}, "FLAGS", "--on", "true") == {"FLAGS": expected}


@pytest.mark.parametrize("version", ["8.5.0", "9.0.1", "8.2.RC1", "9.0.RC1.alpha002"])
def test_a_cann_without_subgraph_recovery_is_refused(version):
    with pytest.raises(InputError, match=r"takes 9\.1"):
        ge_capture.check_cann(version)


@pytest.mark.parametrize("version", ["9.1.0", "9.1.0-beta.1", "9.10.0", "10.0.0", None])
def test_a_newer_or_unknown_cann_is_let_through(version):
    assert ge_capture.check_cann(version) is None


@pytest.mark.parametrize(
    ("change", "cann", "message"),
    [
        ("name=old", "9.0.0", "CANN 9.0.0"),
        ("capture.min_free_gb=1e9", "9.1.0", "GB are free"),
        ("capture.dump_step=0|3-3", "9.1.0", "must end after"),
    ],
)
def test_the_version_the_steps_and_the_disk_are_checked_before_the_script_runs(
    setting_with, tmp_path, change, cann, message
):
    with pytest.raises(InputError, match=message):
        ge_capture.capture(setting_with(change, cann=cann), ENABLED)
    assert standins.calls(tmp_path, "open") == []


def test_a_script_that_does_not_use_the_helper_is_told_how_to(setting_with):
    with pytest.raises(InputError, match=r"dumped nothing.*configure_npu_device"):
        ge_capture.capture(setting_with(script="print('hello')"), ENABLED)


def test_a_script_that_fails_shows_the_end_of_its_log(setting_with):
    context = setting_with("capture.args=[two words, 3]", script="import sys; sys.exit(repr(sys.argv[1:]))")
    with pytest.raises(FusebenchError, match=r"(?s)exited with status 1.*\['two words', '3'\]"):
        ge_capture.capture(context, ENABLED)


def test_a_script_that_times_no_step_gives_no_figure(setting_with):
    finding = ge_capture.time_whole_model(setting_with(script="pass"))
    assert (finding.verdict, finding.gain) == ("failed", None)
    assert "fusebench_dump.step()" in finding.reason


def test_a_capture_in_the_users_folder_keeps_their_subgraphs_and_variables(
    setting_with, tmp_path, monkeypatch
):
    earlier = tmp_path / "project/subgraph_recover" / f"{standins.ABS_ADD.name}_origin_subgraph.air"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("earlier")
    monkeypatch.setenv("NPU_COLLECT_PATH", str(tmp_path / "elsewhere"))
    changes = (
        f"capture.workdir={tmp_path / 'project'}",
        "env.AUTOFUSE_DFX_FLAGS=--codegen_compile_debug=true",
    )
    material = ge_capture.capture(setting_with(*changes, "capture.dump_step=0|2", "device=npu:2"), ENABLED)
    assert [path.read_text() for path in (tmp_path / "project").glob("*/*")] == ["earlier"]
    assert (len(list(material.subgraph_dir.iterdir())), len(material.graphs), len(material.stages)) == (
        3,
        2,
        1,
    )
    assert {path.parent.name for path in material.dump_path.rglob("AscBackend.*")} == {"0", "2"}
    (opened,) = standins.calls(tmp_path, "open")
    assert opened["AUTOFUSE_DFX_FLAGS"] == "--codegen_compile_debug=true;--subgraph_recover=true"
    assert opened["ASCEND_DEVICE_ID"] == "2"


def test_outside_fusebench_the_helper_changes_nothing_unless_given_a_path(tmp_path, monkeypatch):
    dump_config = type("DumpConfig", (), {})()
    adapter = type(sys)("npu_device")
    adapter.global_options = lambda: type("Options", (), {"dump_config": dump_config})
    monkeypatch.setitem(sys.modules, "npu_device", adapter)
    fusebench_dump.configure_npu_device()
    assert vars(dump_config) == {}
    fusebench_dump.configure_npu_device(str(tmp_path / "dump"))
    assert (dump_config.enable_dump, dump_config.dump_mode, dump_config.dump_step) == (True, "all", "0")
    assert Path(dump_config.dump_path).is_dir()


@pytest.mark.parametrize(
    "path",
    [
        fusebench_dump.__file__,
        ge_replay.__file__,
        presets()["tf-autofuse-ge"].with_name("tf_autofuse_ge_script.py"),
    ],
)
def test_what_runs_under_the_users_interpreter_is_python_3_7_and_stands_alone(path):
    tree = ast.parse(Path(path).read_text(), feature_version=(3, 7))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert imports[0].module == "__future__"
    assert all(node.level == 0 and node.module.split(".")[0] in sys.stdlib_module_names for node in imports)
