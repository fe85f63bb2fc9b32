from contextlib import nullcontext
from unittest.mock import MagicMock, Mock

import pytest

from fusebench.benchmark import profiling, trial
from fusebench.benchmark.profiling import Recording, recordings_folder
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault

TAKES = [
    Recording(side, number, f"{recordings_folder('fused')}/{side}-{number}", raw=True)
    for side in ("baseline", "fused")
    for number in range(3)
]


def test_one_process_parses_the_profiles_of_both_sides_and_all_ranks(tmp_path, monkeypatch):
    worker, started = Mock(), []
    monkeypatch.setattr(
        profiling, "start_worker", lambda side, *_: started.append(side) or nullcontext(worker)
    )
    parsed = profiling.parse_recordings(
        Mock(run_dir=tmp_path), Side("fused", "python", tmp_path, ranks=2), *TAKES
    )
    assert [side.ranks for side in started] == [None]
    assert [call.args[2] for call in worker.ask.call_args_list] == [
        str(tmp_path / take.folder) for take in TAKES
    ]
    assert not any(take.raw for take in parsed)


def test_raw_profiles_that_could_not_be_parsed_are_kept(tmp_path, monkeypatch):
    (tmp_path / TAKES[0].folder).mkdir(parents=True)
    bench, stages = MagicMock(run_dir=tmp_path), MagicMock()
    bench.config.resume = False
    stages.measure.return_value.takes = TAKES
    stages.parse_recordings.side_effect = SideFault("fused", "The raw data is kept.")
    side = Side("fused", "python", tmp_path)
    trial.trial(bench, MagicMock(side=side), side, stages)
    assert "raw data is kept" in stages.conclude.call_args.args[4].warnings[0]
    assert (tmp_path / TAKES[0].folder).is_dir()


@pytest.mark.parametrize(
    ("budget_s", "settled_at", "further"), [(100, 2, 2), (25, 9, 2), (0, 9, 0), (100, 0, 0)]
)
def test_profiling_goes_on_until_a_gain_is_explained_or_its_budget_is_spent(
    monkeypatch, budget_s, settled_at, further
):
    rounds, bench = [], MagicMock()
    bench.device.kind, bench.config.profile.budget_s = "cpu", budget_s
    monkeypatch.setattr(profiling, "time", Mock(monotonic=lambda: 10 * len(rounds)))
    monkeypatch.setattr(profiling, "measure_pair", lambda *sides, **_: rounds.append(sides))
    monkeypatch.setattr(profiling, "read_rounds", Mock())
    monkeypatch.setattr(profiling, "savings", lambda *_: Mock(settles=lambda _: len(rounds) >= settled_at))
    recorder = profiling.Recorder(bench, MagicMock(), True, list(TAKES))
    recorder.account_for(Mock(baseline_s=1, variant_s=0.9), Mock(), "separate")
    assert len(rounds) == further
