from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.sides import prepare
from fusebench.config.benchmark import UNCHANGED, BenchmarkConfig
from fusebench.profiles.explaining.steps import read_steps
from tests.kinds.server.mocks import MOCK, workload


def test_a_servers_raw_profile_from_the_locked_card_is_parsed_into_operators(tmp_path):
    served = workload(command=["{python}", MOCK, "--port", "{port}", "--npu", "--profile-dir", "{output}"])
    config = BenchmarkConfig(name="card", device="npu:1", workload=served, variants=[{"name": "v"}])
    bench = open_bench(config, runs.start_run("benchmark", "card", config, tmp_path))
    with working_files(bench):
        side = prepare(bench, UNCHANGED)
        assert bench.pool.plan(side, side, config.measure) == "in_turn"
        with bench.pool.fresh(side) as worker:
            assert side.launcher.profile(
                worker, side, tmp_path / "profile", config, config.profile, [], False
            )
    assert any("matmul" in name.lower() for name in read_steps(tmp_path / "profile", 1).operators["op_type"])
