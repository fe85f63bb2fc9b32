import gzip
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fusebench
from fusebench import FusebenchError, InputError
from fusebench.profiler.session import Profiler

DOCS = Path(__file__).parents[2] / "docs" / "python-api.md"


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture
def mlp(torch):
    layers = [torch.nn.Linear(256, 1024, bias=False), torch.nn.GELU(), torch.nn.Linear(1024, 256, bias=False)]
    return torch.nn.Sequential(*layers).requires_grad_(False)


def python(script, cwd=None, env=None):
    env = {**os.environ, **(env or {})}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def counts(profiler):
    return {op.name: op.count for op in profiler._result().devices[0].ops}


def test_the_manual_s_examples_run(prefect_server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    for expected in ("Bottleneck", "aten::addmm", "forward done", "█", "Weights", "No torch operator ran"):
        assert expected in printed
    assert {op["op_type"] for op in names["change"]["ops"] if not op["variant_count"]} == {
        "aten::div",
        "aten::sqrt",
    }
    events = {event["name"] for event in json.loads(Path("timeline.json").read_text())["traceEvents"]}
    assert {"fusebench::mark::step 2", "nn.Module: Linear_0", "aten::gelu"} <= events
    (comparison,) = names["result"]["comparisons"]
    assert (comparison["verdict"], comparison["accuracy"]) == ("faster", "not_checked")
    assert Path(names["result"]["run_dir"]).parent == tmp_path / "runs"


def test_the_exported_api_is_no_larger_than_the_manual_says():
    public = {name for name in dir(fusebench.Profiler) if not name.startswith("_")}
    assert public == set(re.findall(r"`(\w+)\(", DOCS.read_text().split("| Method |")[1].split("###")[0]))


def test_operator_times_equal_torch_s_own(torch, mlp):
    with Profiler() as profiler:
        for _ in range(3):
            mlp(torch.ones(64, 256))
    theirs = {row.key: row for row in profiler._recording._profile.key_averages()}
    ours = {op.name: op for op in profiler._result().devices[0].ops}
    assert ours["aten::mm"].count == 6
    assert ours.keys() == theirs.keys() - {"ProfilerStep*"}
    for name in ("aten::mm", "aten::gelu", "aten::linear"):
        assert ours[name].total_us == pytest.approx(theirs[name].self_cpu_time_total, abs=0.1)


def test_time_outside_operators_counts_towards_the_bottleneck(torch):
    with Profiler() as profiler:
        time.sleep(0.3)
        profiler.mark("awake")
        torch.ones(1)
    found = profiler._result()
    assert found.bottleneck.kind == "host"
    assert [(interval.label, interval.until) for interval in found.intervals] == [
        ("start", "awake"),
        ("awake", "stop"),
    ]
    assert found.intervals[0].duration_s >= 0.3
    assert sum(interval.duration_s for interval in found.intervals) == pytest.approx(
        profiler.get_total_time()
    )


def test_memory_is_split_into_weights_inputs_activations_and_outputs(torch, mlp):
    data_set = torch.ones(4096, 256)
    for _ in range(2):  # What the first recording left allocated is no part of the second.
        with Profiler(mode="memory") as profiler:
            kept = [mlp(input=data_set[:512]), mlp(data_set[:1024])]
        (host,) = profiler._result().tensors
        assert (host.weights_mb, host.inputs_mb, host.activations_mb, host.outputs_mb) == (2, 1, 8, 1)
        assert host.peak_mb == 8.5
        del kept
    assert not torch.nn.modules.module._has_any_global_hook()


def test_without_a_module_call_those_figures_are_missing_not_zero(torch, capsys):
    with Profiler(mode="memory") as profiler:
        torch.ones(1 << 18)
    (host,) = profiler._result().tensors
    assert (host.weights_mb, host.activations_mb, host.peak_mb) == (None, None, 1)
    profiler.print_memory_summary()
    assert "n/a" in capsys.readouterr().out


def test_an_error_passes_through_and_what_ran_before_it_is_kept(torch, mlp):
    with pytest.raises(RuntimeError, match="shapes"), Profiler(mode="memory") as profiler:
        mlp(torch.ones(1, 3))
    assert counts(profiler)["aten::ones"] == 1
    assert profiler._result().tensors[0].weights_mb == 2


def test_each_profiler_keeps_its_own_recording_however_late_it_is_read(torch):
    with Profiler() as first:
        torch.ones(2).sin()
    with Profiler() as second:
        torch.ones(2).cos()
    assert "aten::cos" in counts(second) and "aten::sin" not in counts(second)
    assert "aten::sin" in counts(first) and "aten::cos" not in counts(first)
    with first:
        torch.ones(2).tan()
    assert "aten::sin" not in counts(first)


def test_labels_stay_text_in_the_notebook_and_the_timeline(torch, tmp_path):
    label = '<script>"解码"\\\x1b[31m'
    with Profiler(name="<b>") as profiler:
        profiler.mark(label)
        torch.ones(1)
    assert all(name.startswith("aten::") for name in counts(profiler))
    page = profiler._repr_html_()
    assert "<script" not in page and "<b>" not in page and "解码" in page and "aten::ones" in page
    with gzip.open(profiler.save_timeline(tmp_path / "new" / "t.json.gz")) as file:
        assert any(event["name"].endswith(label) for event in json.load(file)["traceEvents"])


def test_misuse_says_what_to_do(torch):
    with pytest.raises(InputError, match="Did you mean 'operator'"):
        Profiler(mode="operators")
    profiler = Profiler()
    for call in (profiler.report, profiler.stop, lambda: profiler.mark("x")):
        with pytest.raises(FusebenchError, match=r"no result yet|not running"):
            call()
    with profiler:
        assert profiler._repr_html_() is None
        with pytest.raises(FusebenchError, match="leave the with block"):
            profiler.get_total_time()
        with pytest.raises(FusebenchError, match="is running"):
            Profiler().start()
    with torch.profiler.profile(), pytest.raises(FusebenchError, match="already running"):
        Profiler().start()


def test_a_cell_that_failed_before_its_stop_can_be_run_again(torch):
    Profiler("lost").start()
    with pytest.warns(UserWarning, match="'lost' was still running"), Profiler() as again:
        torch.ones(1)
    assert counts(again)["aten::ones"] == 1


def test_torch_s_own_profiler_inside_the_block_does_not_crash_the_interpreter():
    printed = python(
        "import torch, fusebench\n"
        "with fusebench.Profiler() as ours:\n"
        "    with torch.autograd.profiler.profile(use_kineto=True) as theirs:\n"
        "        torch.ones(1)\n"
        "ours.report(); print(theirs.key_averages()[0].key)"
    )
    assert "ran torch.profiler itself" in printed and "aten::ones" in printed


def test_code_without_torch_gets_its_time_markers_and_memory_and_loads_neither_torch_nor_prefect(tmp_path):
    printed = python(
        "import sys, time, fusebench\n"
        "with fusebench.Profiler() as profiler:\n"
        "    block = b'x' * (200 << 20); del block\n"
        "    profiler.mark('freed'); time.sleep(0.05)\n"
        "profiler.report(); profiler.save_timeline('t.json')\n"
        "start, peak, end = profiler._result().rss_mb\n"
        "assert 190 < peak - start < 220 and end < peak - 150, (start, peak, end)\n"
        "assert profiler.get_total_time() >= 0.05 and profiler.get_recommendations()\n"
        "assert not {'torch', 'prefect'} & sys.modules.keys()",
        tmp_path,
    )
    assert "No torch operator ran" in printed and "freed" in printed
    assert "freed" in {
        event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
