"""The benchmark: is each variant faster than the baseline, is it still right, and why?"""

from prefect import flow

from fusebench.benchmark.run import BenchmarkRun
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.tasks import benchmark as tasks
from fusebench.tasks.lifecycle import recorded_run


@flow(name="benchmark")
def benchmark(config: BenchmarkConfig, out: str | None = None) -> str:
    """Compare each variant of a workload with its baseline."""
    with recorded_run("benchmark", config, out) as run_dir:
        run = BenchmarkRun(config, run_dir)
        tasks.check_environment(run)
        with run.working_files():
            tasks.prepare(run)
            with run.device_held():
                tasks.profile_baseline(run)
                for variant in config.variants:
                    for stage in (tasks.profile_variant, tasks.measure, tasks.check_accuracy):
                        if run.is_open(variant):
                            stage(run, variant)
        for variant in config.variants:
            tasks.explain(run, variant)
    return str(run_dir)
