import numpy as np
import pytest

from fusebench.config.history import HistorySettings
from fusebench.errors import InputError
from fusebench.history.changes import Change, OperatorChange
from fusebench.history.indexing import accept, catch_up, index_run
from fusebench.history.shifts import load_shifts
from fusebench.history.store import open_store
from tests.history.past_runs import comparison, write_regression, write_run

SETTINGS = HistorySettings()


def shifts():
    with open_store(SETTINGS) as store:
        catch_up(store, SETTINGS)
        return load_shifts(store)


def labels(shift):
    return [move.series.label for move in shift.moves]


def test_a_regression_names_its_first_run_its_size_and_what_changed():
    write_regression()
    [shift] = shifts()
    assert (shift.status, shift.first.first_run_id) == ("open", "run-sana-0006")
    assert labels(shift) == ["fused latency", "fused gain"]
    assert [move.change_pct for move in shift.moves] == pytest.approx([10, -8])
    assert shift.changes == (Change("driver", "24.1", "25.0"), Change("commit", "a" * 40, "b" * 40))
    assert shift.operators == (OperatorChange("RmsNorm", 1000, 9000),)


@pytest.mark.parametrize(
    ("before", "after", "label"),
    [
        ({}, {"memory": 2**31}, "fused peak memory"),
        ({}, {"error": 5e-3}, "fused output error"),
        ({"error": 0.0}, {"error": 1e-3}, "fused output error"),
        ({}, {"baseline_s": 0.2, "variant_s": 0.16}, "baseline latency"),
    ],
)
def test_each_metric_is_watched(before, after, label):
    for day in range(9):
        write_run(day, comparison(**(before if day < 6 else after)))
    [shift] = shifts()
    assert (shift.status, labels(shift)[0], shift.changes) == ("open", label, ())


def test_rounding_in_an_exact_output_is_no_shift():
    for day in range(9):
        write_run(day, comparison(error=0.0 if day < 6 else 2e-7))
    assert shifts() == []


@pytest.mark.parametrize("other", [{"chip": "Ascend910B4"}, {"workload": {"params": {"frames": 161}}}])
def test_another_device_or_workload_starts_a_series_of_its_own(other):
    for day in range(10):
        write_run(day, comparison(0.3, 0.2), **other) if day >= 6 else write_run(day)
    assert shifts() == []


@pytest.mark.parametrize("verdict", ["failed", "not_applied", "wrong"])
def test_a_variant_with_a_bad_verdict_adds_no_speed(verdict):
    for day in range(10):
        write_run(day, comparison(variant_s=0.01, verdict=verdict) if day >= 6 else comparison())
    assert shifts() == []


def test_one_cause_is_one_shift_although_noise_reveals_its_series_on_different_days():
    rng = np.random.default_rng(7)
    for day in range(36):
        slow = (1.05 if day >= 20 else 1) * (1 + 0.02 * rng.standard_normal(2))
        write_run(day, comparison(0.1 * slow[0], 0.08 * slow[1]))
    [shift] = [shift for shift in shifts() if shift.status == "open"]
    assert len({move.found_run_id for move in shift.moves}) == 2
    assert sorted(labels(shift)) == ["baseline latency", "fused latency"]


def test_a_second_step_is_a_second_shift():
    write_regression()
    for day in range(9, 15):
        write_run(day, comparison(variant_s=0.088 if day < 12 else 0.097))
    assert [shift.first.first_run_id for shift in shifts()] == ["run-sana-0006", "run-sana-0012"]


@pytest.mark.parametrize(("level", "status"), [(0.08, "recovered"), (0.085, "open")])
def test_a_regression_closes_only_if_the_old_level_returns(level, status):
    write_regression()
    for day in range(9, 15):
        write_run(day, comparison(variant_s=0.088 if day < 12 else level))
    assert [shift.status for shift in shifts()] == [status, "improvement"]


def test_an_accepted_regression_stays_accepted_when_the_index_is_lost(home):
    write_regression()
    [shift] = shifts()
    with open_store(SETTINGS) as store:
        with pytest.raises(InputError, match=shift.shift_id):
            accept(store, "nothing")
        accept(store, shift.shift_id)
    (home / "history.db").unlink()
    assert [(again.shift_id, again.status) for again in shifts()] == [(shift.shift_id, "accepted")]


def test_indexing_runs_again_in_any_order_finds_nothing_new():
    folders = write_regression()
    found = shifts()
    with open_store(SETTINGS) as store:
        for folder in reversed(folders):
            index_run(store, folder, SETTINGS)
    assert shifts() == found


def test_a_suite_adds_nothing_to_its_cells_series():
    write_regression(flow="suite")
    assert shifts() == []
