"""A benchmark through the library, without Prefect."""

from unittest.mock import patch

from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import deciding, record, trial
from fusebench.config.benchmark import UNCHANGED
from fusebench.measure.turns import Allowance, SequentialTest


def counted_rounds():
    """In this block a round has `min_turns` turns, however loaded the machine. The budget must be ample."""
    return patch.object(
        SequentialTest, "allowance", lambda tally: Allowance(0, 600, 0, tally.settings.min_turns)
    )


def run_plain(config, out=None, time_wrong=True):
    """The run's folder, and each variant's comparison as it is stored."""
    bench = open_bench(config, runs.start_run("benchmark", config.name, config, out))
    with working_files(bench), deciding(bench, config.variants):
        baseline = prepare(bench, UNCHANGED)
        reference = inspect(bench, baseline)
        for variant in config.variants:
            record(bench, trial(bench, reference, prepare(bench, variant, baseline), time_wrong=time_wrong))
    runs.finish_run(bench.run_dir)
    return bench.run_dir, {one["variant"]: one for one in runs.read_result(bench.run_dir)["comparisons"]}
