import json
import os
import subprocess
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from fusebench import runs
from fusebench.benchmark import bench as benches
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.tune import TuneConfig
from fusebench.config.validation import validate
from fusebench.errors import InputError
from fusebench.reports import benchmark as report
from fusebench.reports import tune as tune_report
from tests.benchmark.plain import counted_rounds, run_plain
from tests.kinds.server.mocks import running, workload
from tests.tune.plain import tune_plain

MEASURE = {"budget_s": 600, "max_processes": 3}
KEY = "sk-4f9a1c77e0b24d"


def config_of(served, variants, model=BenchmarkConfig, **more):
    data = {"name": "serving", "device": "cpu", "workload": served, "variants": variants, "measure": MEASURE}
    return validate(model, data | more)


def run(served, *variants, **more):
    with counted_rounds():
        return run_plain(config_of(served, list(variants), **more), time_wrong=False)


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    journal = tmp_path_factory.mktemp("serving") / "journal"
    flags = "--token-ms", 5, "--slots", 1, "--journal", journal, "--profile-dir", "{output}"
    served = workload(*flags, api="chat", env={"MOCK_API_KEY": KEY}, api_key_env="MOCK_API_KEY")
    variant = {"name": "quick", "args": ["--slots", 4, "--token-ms", 1, "--per-chunk", 3]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEBENCH_HOME", str(journal.parent))
        run_dir, found = run(served, variant, measure=MEASURE | {"max_processes": 6})
        report.write_reports(run_dir)
    return run_dir, found["quick"], lines_of(journal)


def test_a_real_change_is_found_and_its_operator_named(compared):
    run_dir, found, _ = compared
    assert (found["verdict"], found["accuracy"], found["deciding_metric"]) == (
        "faster",
        "passed",
        "tokens_per_s",
    )
    assert found["measurement"]["layout"] == "separate" and found["metrics"]["ttft_p99_s"] is None
    assert all(found["metrics"][name]["ci_low_pct"] for name in ("ttft_p50_s", "e2e_p50_s", "goodput_per_s"))
    assert "mm" in found["operators"][0]["op_type"]
    assert "too few requests" in (run_dir / "report.html").read_text()


def test_both_sides_get_the_same_new_prompts_and_every_request_is_kept(compared):
    run_dir, found, journal = compared
    records = lines_of(run_dir / "requests" / "quick.jsonl")
    ours, theirs = (
        [one["prompt"] for one in records if one["side"] == side] for side in ("baseline", "quick")
    )
    assert ours == theirs == list(range(found["requests"]["variant"]["sent"]))
    assert {one["tokens"] for one in records} == {8}
    assert [side["cached_pct"] for side in found["requests"].values()] == [0, 0]
    assert Counter(entry.get("prompt") for entry in journal)["One"] == 2


def test_the_key_reaches_the_server_and_no_file_and_nothing_is_left_running(compared):
    run_dir, _, journal = compared
    assert "The key is ***" in (run_dir / "logs" / "quick.log").read_text()
    assert [
        path for path in run_dir.parents[1].rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ] == []
    assert not any(is_running(entry[key]) for entry in journal for key in ("pid", "child") if key in entry)


# The warm-up and the check take 21 requests, so a fault after 25 shows only in the timing.
@pytest.mark.parametrize(
    ("flags", "verdict", "cause"),
    [
        (
            ["--fault", "die", "--after", 25],
            "failed",
            "exited with status 3. Its log says: RuntimeError: the engine",
        ),
        (["--fault", "hang"], "failed", "The server hangs: it sent no token for 1 s"),
        (["--fault", "unready"], "failed", "not ready after 2 s (ready_s)"),
        (["--fault", "bind"], "failed", "address already in use"),
        (["--fault", "empty"], "failed", "the stream had no token"),
        (["--fault", "damaged"], "wrong", "KL divergence"),
        (["--fault", "damaged", "--after", 25], "wrong", "During the timing: The top-1 agreement"),
        (["--fault", "refuse", "--after", 25, "--every", 5], "wrong", "During the timing: Requests failed"),
        (["--fault", "short", "--strict"], "wrong", "shorter than the 8 tokens"),
    ],
)
def test_a_fault_gives_its_cause_and_leaves_nothing_running(flags, verdict, cause, tmp_path):
    limits = {"hang": {"timeout_s": 1}, "unready": {"ready_s": 2}}.get(flags[1], {})
    _, found = run(workload("--journal", tmp_path / "journal"), {"name": "bad", "args": flags, **limits})
    assert found["bad"]["verdict"] == verdict and cause.lower() in found["bad"]["reason"].lower()
    journal = lines_of(tmp_path / "journal")
    assert not any(is_running(entry[key]) for entry in journal for key in ("pid", "child") if key in entry)


def test_a_side_at_a_url_is_said_to_be_uncontrolled_and_zero_goodput_stays_zero():
    served = workload("--prefill-ms", 20, rate_per_s=200, requests=8, slo={"e2e_s": 0.02})
    with running("--strict") as url:
        _, found = run(served, {"name": "theirs", "url": f"{url}/v1/"})
    found = found["theirs"]
    assert (found["accuracy"], found["deciding_metric"]) == ("passed", "goodput_per_s")
    assert (found["metrics"]["goodput_per_s"]["baseline"], found["requests"]["baseline"]["keeps_limits"]) == (
        0,
        False,
    )
    assert any("not controlled" in warning for warning in found["warnings"])
    assert found["requests"]["variant"]["cached_pct"] == 0


def test_the_plain_server_of_the_cases_runs_without_a_launcher_of_ones_own(cases):
    command = ["{python}", str(cases / "use/server/server.py"), "--port", "{port}"]
    served = {"kind": "server", "command": command, "prompts": ["user"], "new_tokens": 2, "requests": 4}
    _, found = run(
        served, {"name": "slots4", "args": "--slots 4"}, measure=MEASURE | {"metric": "ttft_p90_s"}
    )
    assert found["slots4"]["accuracy"] == "passed" and found["slots4"]["improvement_pct"] > 0
    # Each round went on until it had the ten requests that this tail needs.
    assert found["slots4"]["requests"]["variant"]["sent"] == 3 * 12


@pytest.mark.parametrize(
    ("params", "variant", "cause"),
    [
        ({"command": ["sleep", "1"]}, {}, "needs {port}"),
        ({"command": None}, {}, "set 'command'"),
        ({"concurrency": 2, "rate_per_s": 1}, {}, "not both"),
        ({"prompts": []}, {}, "no prompt"),
        ({"prompts": "absent.txt"}, {}, "does not exist"),
        ({"prompts": [{"messages": [{"role": "user", "content": "Hi"}]}]}, {}, "api: chat"),
        ({"url": "localhost:8000"}, {}, "address"),
        ({"url": "http://me:word@127.0.0.1"}, {}, "api_key_env"),
        ({"api_key_env": "MINE"}, {}, "ends in API_KEY"),
        ({}, {"new_tokens": 2}, "same load"),
        ({"url": "http://127.0.0.1:1"}, {"args": ["--slots", 2]}, "not started"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(params, variant, cause):
    with pytest.raises(InputError, match=cause):
        config_of(workload(**params), [{"name": "v", **variant}])


@pytest.mark.slow
@pytest.mark.long
def test_tune_on_a_card_runs_one_server_at_a_time_and_gives_the_command_line(tmp_path, monkeypatch):
    # Only the servers would open the card, so its name is enough.
    resolve = benches.resolve_device
    monkeypatch.setattr(benches, "resolve_device", lambda *a, **k: replace(resolve(*a, **k), name="npu:1"))
    monkeypatch.setenv("MOCK_API_KEY", KEY)
    flags = "--slots", 1, "--token-ms", 4, "--journal", tmp_path / "it's a journal"
    served = workload(*flags, slo={"tpot_s": 0.02}, env={"MOCK_API_KEY": KEY}, api_key_env="MOCK_API_KEY")
    space = {"args": {"--slots": [1, 4], "--token-ms": [30], "--fault": ["damaged"]}}
    measure = MEASURE | {"max_processes": 6, "min_effect_pct": 20}
    config = config_of(served, [], TuneConfig, tune={"only": [], "space": space}, measure=measure)
    with counted_rounds():
        run_dir, result = tune_plain(config, tmp_path)
    outcomes = {trial.name: trial.outcome for trial in result.trials}
    assert outcomes == {"--slots 4": "faster", "--token-ms 30": "not_allowed", "--fault damaged": "wrong"}
    assert result.best.command[-2:] == ["--slots", "4"] and result.best.measurement.layout == "in_turn"
    pids = [entry["pid"] for entry in lines_of(tmp_path / "it's a journal")]
    assert sum(pid != before for before, pid in zip(pids, pids[1:], strict=False)) == len(set(pids)) - 1  # noqa: RUF007
    tune_report.write_reports(run_dir)
    assert "RECIPE_PORT" in (run_dir / "report.html").read_text()
    assert [path for path in run_dir.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    env = os.environ | {"RECIPE_PYTHON": "echo", "RECIPE_PORT": "81"}
    printed = subprocess.check_output([run_dir / "recipe" / "run.sh"], env=env, text=True)
    assert printed.strip() == " ".join(result.best.command[1:]).replace("{port}", "81")
    assert runs.load_result(run_dir).comparisons[0].requests["variant"].keeps_limits
