from dataclasses import replace

import psutil
import pytest

from fusebench.config.measure import Limits, Measure
from fusebench.measure.pool import Footprint, Pool
from fusebench.measure.side import Side


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path, Limits())
    yield pool
    pool.clear()


@pytest.fixture
def side(tmp_path):
    (tmp_path / "model.py").write_text("def build(device):\n    return int\n")
    return Side("a", "python", tmp_path, settings={"factory": f"{tmp_path}/model.py:build"})


SMALL = Footprint(stateless=True, used_bytes=10, device_bytes=70)


def baseline_of_a_round(pool, side, measurement):
    with pool.apart(side, replace(side, name="b"), measurement, swapped=False) as (worker, _):
        assert worker.step(side.name) > 0
        return worker


def test_one_measurement_never_gets_a_process_twice_and_another_gets_those_that_fit(pool, side):
    assert pool.plan(side, replace(side, name="b"), Measure(), (SMALL, SMALL)) == "separate"
    first = [baseline_of_a_round(pool, side, "one") for _ in range(3)]
    second = [baseline_of_a_round(pool, side, "two") for _ in range(3)]
    assert len({*first}) == len({*second}) == 3
    assert {*first} & {*second} == {*first[:2]}


def test_sides_that_do_not_fit_together_are_loaded_in_turn(pool, side):
    large = replace(SMALL, used_bytes=40)
    assert pool.plan(side, replace(side, name="b"), Measure(), (large, large)) == "in_turn"


def test_idle_workers_end_with_the_pool(pool, side):
    with pool.for_inspection(side) as worker:
        pool.offer(side, SMALL, SMALL)
    process = psutil.Process(worker._links[0]._process.pid)
    assert len(pool) == 1
    pool.clear()
    assert not process.is_running() and len(pool) == 0


def test_a_worker_that_has_state_or_is_discarded_or_met_a_fault_is_not_kept(pool, side):
    with pool.for_inspection(side):
        pool.offer(side, replace(SMALL, stateless=False), SMALL)
    assert len(pool) == 0
    with pool.for_inspection(side) as worker:
        pool.offer(side, SMALL, SMALL)
        pool.discard(worker)
    assert len(pool) == 0
    with pytest.raises(KeyError), pool.for_inspection(side):
        pool.offer(side, SMALL, SMALL)
        raise KeyError
    assert len(pool) == 0
