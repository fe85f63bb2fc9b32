import json
from contextlib import nullcontext
from pathlib import Path
from uuid import UUID, uuid4

import openpyxl
import pytest

import fusebench
from fusebench import api, jobs, runs
from fusebench.config.loading import config_from_data, load_config
from fusebench.config.stored import rerun_config
from fusebench.config.validation import check_files
from fusebench.errors import InputError
from fusebench.service import cells
from fusebench.service.remote_runs import Update
from fusebench.suite.matrix import load_models, plan_cells, start_matrix
from tests.service.live import write_tiny


@pytest.fixture
def nothing_changed(monkeypatch):
    """For cells that are only marked as finished, and so have no stages to check."""
    monkeypatch.setattr("fusebench.suite.kept_cells.CellCheck.change_since", lambda *_: None)


def suite(**keys):
    return config_from_data({"flow": "suite", "name": "sweep", **keys})


def plan(config):
    return {cell.name: data for cell, data in plan_cells(config, load_models(config))}


def start(config):
    models = load_models(config)
    return start_matrix(config, models, plan_cells(config, models), runs.start_run("suite", "sweep", config))


def test_the_matrix_is_models_by_dtypes_by_sizes_by_variants(tmp_path):
    sizes = [{"name": f"f{n}", "params": {"frames": n}, "models": ["sana-video"]} for n in (2, 4)]
    cells = plan(
        suite(
            models=["sana-video", str(write_tiny(tmp_path))],
            dtypes=["fp32", "bfloat16"],
            sizes=sizes,
            variants=[{"name": "a"}, {"name": "b", "env": {"B": "1"}}],
            changes={"measure": {"budget_s": 3}},
        )
    )
    assert len(cells) == 2 * 2 * 2 + 2 * 2
    cell, own = cells["sana-video-bf16-f4-b"], load_config("sana-video")
    assert cell["workload"]["params"] == own.workload.params | {"dtype": "bf16", "frames": 4}
    assert cell["measure"] == own.measure.model_dump() | {"budget_s": 3}
    assert [variant["name"] for variant in cell["variants"]] == ["b"]


def test_a_commands_keys_may_stand_directly_under_a_variant():
    (cell,) = plan(suite(models=["command"], variants=[{"name": "a", "args": ["--a"]}])).values()
    assert cell["variants"][0]["params"] == {"args": ["--a"]}


def test_the_preset_has_valid_cells():
    assert len(plan(load_config("sana-video-suite"))) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sizes": [{"name": "s", "params": {"frame": 2}}]}, "cell sana-video-s-.*Did you mean 'frames'"),
        ({"models": ["sana-vidoe"]}, "Did you mean 'sana-video'"),
        ({"models": ["tf-autofuse"]}, "not a benchmark"),
        ({"dtypes": ["fp32", "float32"]}, "both named"),
        ({"sizes": [{"name": str(n)} for n in range(1001)]}, "more than 1,000 cells"),
        ({"resume": True}, "no 'earlier_run'"),
    ],
)
def test_a_slip_is_refused_before_any_work(keys, message):
    with pytest.raises(InputError, match=message):
        plan(suite(**{"models": ["sana-video"]} | keys))


@pytest.mark.usefixtures("nothing_changed")
def test_a_rerun_uses_the_stored_models_and_the_commit_of_the_first_cell(tmp_path):
    tiny = write_tiny(tmp_path)
    tiny.write_text(tiny.read_text() + "source: {url: 'https://host.invalid/r.git', ref: main}\n")
    first = start(suite(models=[str(tiny)], dtypes=["fp32", "fp16"]))
    done = {"status": "finished", "comparison": {"verdict": "faster"}, "source": {"commit": "c" * 40}}
    first.update("tiny-fp32-control", **done)
    tiny.write_text(tiny.read_text().replace("size: 8", "size: 99"))

    resumed = start(rerun_config(first.run_dir, resume=True))
    assert [cell.name for cell in resumed.unfinished()] == ["tiny-fp16-control"]
    config = resumed.config("tiny-fp16-control")
    assert (config["source"]["ref"], config["workload"]["params"]["size"]) == ("c" * 40, 8)
    assert len(start(rerun_config(first.run_dir)).unfinished()) == 2
    assert (
        len(start(rerun_config(first.run_dir, ["changes.measure.budget_s=9"], resume=True)).unfinished()) == 2
    )
    moved = start(rerun_config(first.run_dir, ["changes.source.ref=v2"]))
    assert moved.config("tiny-fp32-control")["source"]["ref"] == "v2"


@pytest.mark.usefixtures("nothing_changed")
def test_a_suite_resumes_without_its_files_and_with_the_patch_that_it_had(tmp_path):
    tiny, patch = write_tiny(tmp_path), tmp_path / "fast.diff"
    tiny.write_text(tiny.read_text() + "source: {url: 'https://host.invalid/r.git'}\n")
    patch.write_text("then")
    variants = [{"name": "a", "patches": [str(patch)]}]
    matrix = start(suite(models=[str(tiny)], dtypes=["fp32", "fp16"], variants=variants))
    matrix.update("tiny-fp32-a", status="finished", comparison={"verdict": "faster"})
    tiny.unlink()
    for change in (lambda: patch.write_text("now"), patch.unlink):
        change()
        matrix = start(check_files(rerun_config(matrix.run_dir, resume=True)))
        assert [cell.name for cell in matrix.unfinished()] == ["tiny-fp16-a"]
        assert (
            Path(config_from_data(matrix.config("tiny-fp16-a")).variants[0].patches[0].diff).read_text()
            == "then"
        )


@pytest.mark.parametrize(
    ("override", "cell", "refs"),
    [
        ("changes.measure.budget_s=9", "sana-video-fp32-new", ("c" * 40, "d" * 40)),
        ("dtypes=[bf16]", "sana-video-bf16-new", ("c" * 40, "d" * 40)),
        ("variants.0.ref=other", "sana-video-fp32-new", ("c" * 40, "other")),
        ("changes.source.ref=v2", "sana-video-fp32-new", ("v2", "feature")),
    ],
)
def test_a_changed_rerun_moves_only_the_refs_that_were_set(override, cell, refs):
    changes = {"source.url": "https://host.invalid/r.git", "source.ref": "main"}
    variants = [{"name": "new", "ref": "feature"}]
    first = start(suite(models=["sana-video"], dtypes=["fp32"], variants=variants, changes=changes))
    first.update("sana-video-fp32-new", source={"commit": "c" * 40, "variants": {"new": "d" * 40}})
    config = start(rerun_config(first.run_dir, [override])).config(cell)
    assert (config["source"]["ref"], config["variants"][0]["ref"]) == refs


def test_a_new_ref_of_a_variant_is_not_replaced_by_its_old_commit(tmp_path):
    tiny = write_tiny(tmp_path)
    tiny.write_text(tiny.read_text() + "source: {url: 'https://host.invalid/r.git', ref: main}\n")
    first = start(suite(models=[str(tiny)], variants=[{"name": "new", "ref": "feature"}]))
    first.update("tiny-new", source={"commit": "c" * 40, "variants": {"new": "d" * 40}})
    moved = start(rerun_config(first.run_dir, ["variants.0.ref=other"]))
    assert moved.config("tiny-new")["variants"][0]["ref"] == "other"


def test_cells_of_one_model_at_different_commits_are_pointed_out():
    changes = {"source.url": "https://host.invalid/r.git"}
    matrix = start(
        suite(models=["sana-video"], dtypes=["fp32", "bf16"], variants=[{"name": "a"}], changes=changes)
    )
    for name, digit in zip(matrix.cells, "cd", strict=True):
        matrix.update(name, source={"commit": digit * 40})
    assert "cccccccccccc, dddddddddddd" in repr(jobs.outcome_of(matrix.run_dir).brief)


def test_a_model_with_a_typed_secret_is_refused_and_not_run_with_stars(tmp_path):
    tiny = write_tiny(tmp_path)
    tiny.write_text(tiny.read_text().replace("size: 8", "api_key: typed-secret-1"))
    with pytest.raises(InputError, match="holds a secret"):
        plan(suite(models=[str(tiny)]))


def test_a_failed_cell_stops_no_other_and_resuming_does_only_that_one(tmp_path, prefect_server, home):
    from prefect.client.orchestration import get_client

    sizes = [{"name": "bad", "params": {"broken": True}}, {"name": "good"}]
    first = fusebench.run(
        {"flow": "suite", "name": "sweep", "models": [str(write_tiny(tmp_path))], "sizes": sizes}
    )
    bad, good = first["comparisons"]
    assert (bad["verdict"], bad["improvement_pct"], good["accuracy"]) == ("failed", None, "passed")
    run_dir = home / "runs" / first["run_dir"]
    rows = list(openpyxl.load_workbook(run_dir / "report.xlsx")["Cells"].values)
    assert [(row[2], row[4]) for row in rows[1:]] == [("bad", "failed"), ("good", good["verdict"])]
    cell = json.loads((home / "runs" / good["run_dir"] / "result.json").read_text())
    with get_client(sync_client=True) as client:
        subflow = client.read_flow_run(UUID(cell["flow_run_id"]))
        states = [
            client.read_flow_run(
                UUID(runs.load_result(home / "runs" / one["run_dir"]).flow_run_id)
            ).state_name
            for one in (first, bad, good)
        ]
    assert states == ["Failed", "Failed", "Completed"]
    assert (subflow.name, bool(subflow.parent_task_run_id)) == ("tiny-good-control", True)

    again, kept = jobs.outcome_of(api.run_flow(rerun_config(run_dir, resume=True), None)).summary[
        "comparisons"
    ]
    assert (again["verdict"], kept) == ("failed", good) and again["run_dir"] != bad["run_dir"]
    assert len(list(home.glob("runs/*"))) == 5


def test_cells_that_no_worker_takes_are_given_up(tmp_path, prefect_server):
    from prefect.client.orchestration import get_client

    from fusebench.service.deploying.deployments import ensure_pool

    config = {
        "flow": "suite",
        "name": "s",
        "models": [str(write_tiny(tmp_path))],
        "pool": "cpu",
        "wait_s": 0.1,
    }
    with pytest.raises(InputError, match="fusebench serve --pool cpu"):
        fusebench.run(config)
    with get_client(sync_client=True) as client:
        ensure_pool(client, "cpu")
        summary = fusebench.run(config)
        (cell,) = runs.read_result(tmp_path / summary["run_dir"])["cells"]
        assert client.read_flow_run(UUID(cell["flow_run_id"])).state.is_cancelled()
    assert "No worker took it" in summary["comparisons"][0]["reason"]


def test_on_a_fleet_a_models_cells_wait_for_the_first_ones_commit_and_a_lost_cell_is_sent_again(monkeypatch):
    sent = {}

    class Fleet:
        def submit(self, config, kind, name):
            sent[flow_run_id := uuid4()] = config["source"]["ref"]
            return flow_run_id

        def updates(self, idle_s):
            yield Update(list(sent)[-1], "crashed", "Its worker was killed.")
            for _ in range(2):
                yield Update(list(sent)[-1], "finished", result={"source": {"commit": "c" * 40}})

    monkeypatch.setattr(cells, "remote_runs", lambda: nullcontext(Fleet()))
    changes = {"source.url": "https://host.invalid/r.git", "source.ref": "main"}
    matrix = start(
        suite(models=["sana-video"], dtypes=["fp32", "bf16"], variants=[{"name": "a"}], changes=changes)
    )
    cells.run_cells_on_workers(matrix, "cpu", 60)
    assert list(sent.values()) == ["main", "main", "c" * 40]
    assert matrix.unfinished() == []
