import json
import random
import sys

import numpy as np
import pytest

from fusebench.config.kind import kind_of
from fusebench.kinds.command import printed as command_printed
from fusebench.kinds.command import results as command_results
from fusebench.kinds.command.build import build
from fusebench.worker.errors import WorkloadError
from fusebench.worker.invocation import fill, prepare
from fusebench.worker.workloads.base import Request


@pytest.fixture
def folder(tmp_path):
    """Its name would be a pattern to glob."""
    made = tmp_path / "my [models]"
    made.mkdir()
    return made


@pytest.fixture
def workload(folder):
    def make(script=None, workspace=None, device="cpu", **params):
        params = {"command": ["sh", "-c", script], "config_dir": str(folder), **params}
        return build(Request(device, kind_of("command").complete(params), {}, workspace, folder / "scratch"))

    return make


def time_of(workload):
    workload.new_stepper()()
    return workload.reported_s()


def printed(text, **metric):
    metric = {"pattern": None, "key": None, "unit": "s", "pick": "last", **metric}
    return command_results.metric_seconds(command_results.metric_values(text, metric), metric)


def test_without_a_metric_a_step_is_the_wall_time_and_there_is_nothing_to_compare(workload):
    sleeping = workload(command=["sleep", "0.05"])
    assert time_of(sleeping) >= 0.05
    assert not sleeping.has_output


def test_arguments_reach_the_program_as_typed(workload, folder):
    script = 'printf "%s|" "$@" > seen'
    time_of(
        workload(command=["sh", "-c", script, "sh", "a b", "$HOME", "*", ""], args=["{device}", "{{device}}"])
    )
    assert (folder / "seen").read_text() == "a b|$HOME|*||cpu|{device}|"


@pytest.mark.parametrize(
    ("device", "visible", "seen"),
    [("npu:0", "", "npu:0 0"), ("npu:2", "", "npu:0 2"), ("npu:1", "4,6", "npu:0 6")],
)
def test_the_chosen_device_becomes_the_program_s_first(workload, folder, monkeypatch, device, visible, seen):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    time_of(workload('echo "{device} $ASCEND_RT_VISIBLE_DEVICES" > seen', device=device))
    assert (folder / "seen").read_text() == seen + "\n"


def test_a_shell_s_own_variables_are_not_placeholders():
    assert fill("${output} {output} {other}", {"output": "here"}) == "${output} here {other}"


def test_with_a_source_it_starts_in_the_checkout_and_imports_from_it(workload, folder, tmp_path):
    checkout = tmp_path / "checkout"
    (checkout / "scripts").mkdir(parents=True)
    (checkout / "model.py").write_text("LATENCY = 7")
    (checkout / "scripts" / "infer.py").write_text("import model; print('took', model.LATENCY)")
    metric = {"pattern": r"took (\S+)", "unit": "ms"}
    assert time_of(workload(None, checkout, command="{python} scripts/infer.py", metric=metric)) == 0.007
    inside = workload(None, checkout, command="{python} infer.py", cwd="{source}/scripts", metric=metric)
    assert time_of(inside) == 0.007


def test_source_without_a_source_is_named(workload):
    with pytest.raises(WorkloadError, match="has no 'source'"):
        time_of(workload(command=["ls", "{source}"]))


def test_a_json_metric_is_found_in_a_folder_that_is_new_for_each_run(workload, folder):
    script = "cd '{output}' && mkdir metrics && echo '{\"mean_s\": 7.5}' > metrics/run$$_summary.json"
    metric = {"file": "{output}/metrics/*_summary.json", "key": "mean_s", "unit": "s"}
    reporting = workload(script, metric=metric)
    assert [time_of(reporting), time_of(reporting)] == [7.5, 7.5]
    assert not list((folder / "scratch").iterdir())


def test_a_file_left_from_an_earlier_run_is_neither_read_nor_deleted(workload, folder):
    script = "test -e m.json || echo '{\"t\": 2}' > m.json"
    once = workload(script, metric={"file": "m.json", "key": "t", "unit": "s"}, output="m.json")
    assert time_of(once) == 2
    for call in (once.new_stepper(), once.probe):
        with pytest.raises(WorkloadError, match="left from before"):
            call()
    assert (folder / "m.json").exists()


def test_the_same_file_written_again_at_once_counts_as_new(workload):
    again = workload("echo '{\"t\": 2}' > m.json", metric={"file": "m.json", "key": "t", "unit": "s"})
    assert [time_of(again) for _ in range(10)] == [2] * 10


def test_only_what_this_run_appended_to_a_log_counts(workload, folder):
    (folder / "log").write_text("t=100\n")
    metric = {"file": "log", "pattern": r"t=(\S+)", "unit": "s", "pick": "mean"}
    assert time_of(workload("echo t=1 >> log; echo t=3 >> log", metric=metric)) == 2
    with pytest.raises(WorkloadError, match="is not in log"):
        time_of(workload("echo skipped >> log", metric=metric))


def test_a_number_written_over_one_that_it_begins_with_is_read_whole(workload, folder):
    (folder / "time").write_text("0.5")
    metric = {"file": "time", "pattern": r"(\S+)", "unit": "s"}
    assert time_of(workload("printf 0.52 > time", metric=metric)) == 0.52


def test_two_new_metric_files_are_not_chosen_between(workload):
    with pytest.raises(WorkloadError, match="matches 2 new files"):
        time_of(workload("touch a.json b.json", metric={"file": "*.json", "key": "t", "unit": "s"}))


def test_a_coloured_metric_on_standard_error_is_found(workload):
    script = r"printf 'speed \033[32m40\033[0m it/s\r' >&2"
    rate = workload(script, metric={"pattern": r"speed (\S+)", "unit": "it/s"})
    assert time_of(rate) == 0.025


def test_a_missing_key_lists_those_that_are_there(workload):
    with pytest.raises(WorkloadError, match="Its keys: latency_s"):
        time_of(workload("echo '{\"latency_s\": 1}'", metric={"key": "latency", "unit": "s"}))


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo no weights >&2; exit 4", "status 4.\nno weights"), ("kill -9 $$", "killed by signal 9")],
)
def test_a_failure_carries_the_program_s_last_words(workload, script, message):
    with pytest.raises(WorkloadError, match=message):
        time_of(workload(script))


@pytest.mark.parametrize(
    ("text", "metric", "seconds"),
    [
        ("t 9\nt 1\nt 2", {"pattern": r"t (\S+)"}, 2),
        ("t 9\nt 1\nt 2", {"pattern": r"t (\S+)", "pick": "median"}, 2),
        ("t 1\nt 4", {"pattern": r"t (\S+)", "unit": "per_s", "pick": "mean"}, 0.625),
        ("t 1,250.5 ms", {"pattern": r"t (\S+)", "unit": "ms"}, 1.2505),
        ("t 12,5 ms", {"pattern": r"t (\S+)", "unit": "ms"}, 0.0125),
        ("It took 1.5e3.", {"pattern": r"took (\S+)", "unit": "us"}, 0.0015),
        ("耗时：3.5秒", {"pattern": r"耗时：([\d.]+)"}, 3.5),
        ("3,250,7", {"pattern": r"^\d+,(\d+),"}, 250),
        ('loading {1/2}\nINFO {"a": {"b": 3}} done', {"key": "a.b"}, 3),
        ('{\n "runs": [{"t": 1}, {"t": 5}]\n}', {"key": "runs.t", "pick": "mean"}, 3),
        ('[{"t": 1}, {"t": 5}]', {"key": "0.t"}, 1),
        ('{"runs": [1, 5]}', {"key": "runs[0]"}, 1),
        ('{"p99.9": "4"}', {"key": "p99.9"}, 4),
    ],
)
def test_a_metric_is_read_as_programs_print_it(text, metric, seconds):
    assert printed(text, **metric) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("text", "metric", "message"),
    [
        ("t 1.2e-05", {"pattern": r"t ([\d.]+)"}, "only a part"),
        ("t 1,250 ms", {"pattern": r"t ([\d.]+)"}, "only a part"),
        ("t 1,250 ms", {"pattern": r"([\d.]+) ms"}, "only a part"),
        ("t 12.5 ms", {"pattern": r".*(\d+) ms"}, "only a part"),
        ("t 1,250 ms", {"pattern": r"t (\S+)"}, "thousands or decimals"),
        ("t 0.00", {"pattern": r"t (\S+)"}, "above 0"),
        ('{"t": NaN}', {"key": "t"}, "above 0"),
        ('{"t": null}', {"key": "t"}, "not a number"),
        ('{"t": true}', {"key": "t"}, "not a number"),
        ('{"t":' * 100_000, {"key": "t"}, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_doubtful_metric_is_refused(text, metric, message):
    with pytest.raises(WorkloadError, match=message):
        printed(text, **metric)


def test_no_pattern_gives_another_number_than_the_one_printed():
    draw = random.Random(0)
    patterns = [
        r"t (\S+) s",
        r"t (\d+)",
        r"t ([\d.]+)",
        r"([\d.]+) s",
        r"(\d+) s",
        r"t.*(\d+\.\d+)",
        r"t (\d)",
    ]
    read = 0
    for _ in range(3000):
        text = format(10 ** draw.uniform(-6, 7), draw.choice([".3f", ".2e", "g", ",.2f", ".0f"]))
        metric = {"pattern": draw.choice(patterns)}
        try:
            values = command_results.metric_values(f"t {text} s", metric)
        except WorkloadError:
            continue
        assert values in ([], [float(text.replace(",", ""))]), (text, metric)
        read += len(values)
    assert read > 1000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_metric_file_may_be_in_any_usual_encoding(workload, folder, encoding):
    (folder / "saved").write_bytes('{\r\n"耗时": 3}'.encode(encoding))
    assert time_of(workload("cp saved m.json", metric={"file": "m.json", "key": "耗时", "unit": "s"})) == 3


def test_numeric_outputs_become_arrays(workload, folder):
    values = np.arange(6, dtype=np.float16)
    np.save(folder / "a.npy", values)
    np.savez(folder / "b.npz", x=values)
    values.tofile(folder / "c.bin")
    (folder / "d.json").write_text(json.dumps({"scores": [[0.5, 1]], "rows": [[1], [2, 3]], "label": "cat"}))
    several = workload("cp a.npy b.npz d.json '{output}'", output="{output}/*").probe()
    assert several["a.npy"].tolist() == several["b.npz"]["x"].tolist() == values.tolist()
    assert several["d.json"]["scores"].tolist() == [[0.5, 1]]
    assert several["d.json"]["rows"]["1"].tolist() == [2, 3]
    raw = workload("cp c.bin '{output}'/z$$.bin", output="{output}/z*.bin", output_dtype="float16").probe()
    assert raw.tolist() == values.tolist()


def test_other_outputs_must_match_exactly(workload):
    first, same, other = (
        workload(f"echo {word}", output="stdout").probe() for word in ("1.0", "1.0", "1.00")
    )
    assert first == same != other


def test_an_empty_or_pickled_output_never_passes(workload, folder):
    np.save(folder / "objects.npy", np.array([sys.maxsize, None]), allow_pickle=True)
    with pytest.raises(WorkloadError, match="cannot be read as numbers"):
        workload("cp objects.npy '{output}'", output="{output}/objects.npy").probe()
    with pytest.raises(WorkloadError, match="is empty"):
        workload("true", output="stdout").probe()


def test_what_a_command_prints_is_in_no_file_of_the_run(workload, tmp_path):
    script = f"echo printed-$((6 * 7)); ! grep -rl printed-$((6 * 7)) {tmp_path} && echo t 3"
    assert time_of(workload(script, metric={"pattern": r"^t (\d)", "unit": "s"})) == 3


def test_a_command_that_prints_without_end_is_stopped(workload, monkeypatch):
    monkeypatch.setattr(command_printed, "MAX_PRINTED_BYTES", 1 << 20)
    with pytest.raises(WorkloadError, match="printed more than 1 MB"):
        time_of(workload("while :; do seq 99999; sleep 0.05; done"))


@pytest.mark.parametrize(
    ("device", "ranks", "visible", "shown"),
    [
        ("npu:0", 2, None, "0,1"),
        ("npu:1", 2, "4,5,7,6", "5,7"),
        ("npu:0", 1, None, "0"),
        ("npu:0", None, None, "0"),
    ],
)
def test_a_command_is_shown_only_the_locked_devices(folder, device, ranks, visible, shown):
    env = {"ASCEND_RT_VISIBLE_DEVICES": visible} if visible else {}
    launch = prepare(
        {"command": ["x"]}, device=device, python="", workspace=None, output=folder, env=env, ranks=ranks
    )
    assert launch.env.get("ASCEND_RT_VISIBLE_DEVICES") == shown
