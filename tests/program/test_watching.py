import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from fusebench.capture.watching import records_in, summary_of
from fusebench.errors import FusebenchError, InputError
from fusebench.program.configs import config_data, tune_config
from fusebench.program.watching import Program, capture, has_true_copy
from fusebench.worker import sending
from fusebench.worker.program.intercepting import Call, Interceptor
from fusebench.worker.program.sampling import CallSample
from fusebench.worker.program.taking import take_model

PROGRAMS = Path(__file__).with_name("programs")


def watch(folder, *arguments, **settings):
    defaults = {"keep_calls": True, "model_limit_bytes": 1 << 20, "time_layers": True, "cloudpickle": ""}
    hooks = {"folder": str(folder), **defaults, **settings}
    Program([sys.executable, *map(str, arguments)], 300).run(hooks, folder / "log")
    return records_in(folder)[0]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    record = watch(folder, PROGRAMS / "many_models.py")
    return record, {model["expression"]: model for model in record["models"]}, folder


def calls_of(model):
    return sending.load(Path(model["calls_file"]), "cpu", "cpu")


def test_each_outermost_model_is_found_with_its_entry_and_its_name(watched):
    assert {name: (model["entries"], model["calls"]) for name, model in watched[1].items()} == {
        "encoder": (["forward"], 400),
        "writer": (["generate"], 1),
        "app.parts['codec']": (["decode"], 1),
        "twin": (["forward"], 1),
        "locked": (["forward"], 1),
        "scripted": (["forward"], 1),
        "student": (["forward"], 1),
    }
    assert watched[1]["encoder"]["called_by"] == "Encoder.encode"
    assert [model.name for model in summary_of(watched[0]).models][:3] == ["encoder", "writer", "codec"]
    assert [watched[1][name]["identity"]["number"] for name in ("encoder", "twin", "locked")] == [1, 2, 3]


def test_calls_are_kept_as_they_began_with_their_modes(watched):
    (generate,), (decode,) = calls_of(watched[1]["writer"]), calls_of(watched[1]["app.parts['codec']"])
    assert (generate["entry"], generate["kwargs"]) == ("generate", {"steps": 3})
    assert (decode["grad"], decode["autocast"]) == ("off", "bfloat16")
    assert calls_of(watched[1]["encoder"])[0]["grad"] == "inference"


def test_the_sample_spans_the_traffic_and_leaves_the_data_set_behind(watched):
    calls = calls_of(watched[1]["encoder"])
    rows = [len(call["args"][0]) for call in calls if call["use"] == "timed"]
    assert len(rows) == 16 and min(rows) < 80 and max(rows) > 320 and 150 < sum(rows) / 16 < 250
    assert max(len(call["args"][0]) for call in calls) == 400
    assert Path(watched[1]["encoder"]["calls_file"]).stat().st_size < 400_000


def test_a_model_is_saved_as_the_program_left_it_with_the_scripts_own_class(watched):
    twin = sending.load(Path(watched[1]["twin"]["model_file"]), "cpu", "cpu")
    assert twin.linear.weight.dtype == torch.float64
    assert not hasattr(type(twin).forward, "__wrapped__")


def test_a_model_that_cannot_be_pickled_is_taken_from_the_program(watched):
    process, models, _ = watched
    assert models["locked"]["model_file"] is None and models["locked"]["obstacle"] is None
    config = tune_config(config_data("x", process, models["locked"], from_file=False), [])
    assert config.workload.params["program"]["number"] == 3
    assert config.measure.threads == models["locked"]["threads"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_true"), [("app.parts['codec']", True), ("writer", False)])
def test_a_copy_is_used_only_if_it_repeats_the_programs_first_call(watched, name, is_true):
    assert watched[1][name]["model_file"]
    assert has_true_copy(Program([], 300), watched[0], watched[1][name]) is is_true


def test_models_that_cannot_be_tuned_say_why(watched):
    assert "trains" in watched[1]["student"]["obstacle"]
    assert "TorchScript" in watched[1]["scripted"]["obstacle"]


def test_time_is_divided_by_part_and_by_module(watched):
    program = summary_of(watched[0])
    assert program.importing_s > 0 and program.other_s >= 0
    assert [(layer.name, layer.calls) for layer in program.models[1].layers] == [("embed", 3), ("head", 3)]
    assert [layer.name for layer in program.models[2].layers] == ["first", "second"]


@pytest.mark.slow
def test_the_program_draws_the_numbers_that_it_draws_alone(watched):
    alone = subprocess.run([sys.executable, PROGRAMS / "many_models.py"], capture_output=True, text=True)
    assert alone.stdout and alone.stdout in (watched[2] / "log").read_text()


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["-u", "-m", "json.tool", "-h"], 1),
        (["-c", "pass", "-m"], 0),
        (["-B", PROGRAMS / "empty.py", "a"], 1),
    ],
)
def test_pythons_own_options_are_not_taken_for_the_programs(given, kept, tmp_path):
    (tmp_path / "empty.py").touch()
    given = [str(tmp_path / word.name) if isinstance(word, Path) else word for word in given]
    assert watch(tmp_path, *given)["arguments"] == given[kept:]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["-c", "print(1)"], InputError, "no model to tune: it does not import torch"),
        (["-I", "-c", "pass"], InputError, "without -I"),
        (["-c", "1 / 0"], FusebenchError, "(?s)exited with status 1.*ZeroDivisionError"),
    ],
)
def test_a_program_that_fails_or_has_no_model_gets_a_clear_answer(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        capture(Program([sys.executable, *arguments], 60), tmp_path / "capture")


def test_kept_calls_stay_within_the_limit(tmp_path):
    sample, limit = CallSample(tmp_path / "sample", "cpu", limit_bytes=200_000), 200_000
    for rows in [*range(1, 60), 1000]:
        sample.offer(Call(None, "forward", (torch.zeros(rows, 200),), {}), "__call__")
        assert sum(file.stat().st_size for file in (tmp_path / "sample").iterdir()) <= limit
    assert sample.finish(tmp_path / "calls.pt", 0.001) > 0 and "at most" in sample.fault
    assert [file.name for file in tmp_path.iterdir()] == ["calls.pt"]


def test_a_pipelines_component_knows_its_pipeline_and_all_hooks_come_off():
    from diffusers import DiffusionPipeline

    class Pipeline(DiffusionPipeline):
        def __init__(self, unet):
            self.register_modules(unet=unet)

        def __call__(self, steps):
            return [self.unet(torch.ones(2)) for _ in range(steps)]

    before, seen = (dict(vars(torch.nn.Module)), dict(vars(Pipeline)), torch.nn.Linear.forward), []
    interceptor = Interceptor(lambda call: nullcontext(seen.append(call)))
    try:
        Pipeline(torch.nn.Linear(2, 2))(steps=2)
    finally:
        interceptor.close()
    assert [(call.pipeline[0].kwargs, call.pipeline[1]) for call in seen] == [({"steps": 2}, "unet")] * 2
    assert before == (dict(vars(torch.nn.Module)), dict(vars(Pipeline)), torch.nn.Linear.forward)


def test_a_program_that_is_cut_short_deletes_nothing_and_prints_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    for name in ("out/a", "b", "c", "out"):
        (tmp_path / name).is_dir() or (tmp_path / name).write_text("kept")
        os.utime(tmp_path / name, (1, 1))
    script = (
        "import os, shutil, sys, torch; shutil.rmtree('out'); os.remove('b'); open('new', 'w').close();"
        "os.replace('new', 'c'); print('private', file=sys.stderr); torch.nn.Linear(2, 2)(torch.ones(2))"
    )
    assert take_model(["-c", script], str(tmp_path), "Linear", 1, tmp_path).in_features == 2
    assert [(tmp_path / name).read_text() for name in ("out/a", "b", "c")] == ["kept"] * 3
    assert "private" not in capsys.readouterr().err
