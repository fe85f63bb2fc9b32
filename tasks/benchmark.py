"""The stages of a benchmark. None is cached: a measurement is only worth anything when it is new."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from fusebench.benchmark.run import BenchmarkRun
from fusebench.config.benchmark import BASELINE
from fusebench.config.variant import Variant
from fusebench.measure.worker import SideFault


@task(name="check-environment", cache_policy=NO_CACHE)
def check_environment(run: BenchmarkRun) -> None:
    run.check_environment()


@task(name="prepare", cache_policy=NO_CACHE)
def prepare(run: BenchmarkRun) -> None:
    run.prepare()


@task(name="profile-baseline", cache_policy=NO_CACHE)
def profile_baseline(run: BenchmarkRun) -> None:
    run.profile_baseline()
    _parse_if_raw(run, BASELINE)


@task(name="profile-variant", task_run_name="profile {variant.name}", cache_policy=NO_CACHE)
def profile_variant(run: BenchmarkRun, variant: Variant) -> None:
    run.profile_variant(variant)
    _parse_if_raw(run, variant.name)


@task(name="parse-profile", task_run_name="parse profile of {side}", cache_policy=NO_CACHE, retries=2)
def parse_profile(run: BenchmarkRun, side: str) -> None:
    run.parse_profile(side)


@task(name="measure", task_run_name="measure {variant.name}", cache_policy=NO_CACHE)
def measure(run: BenchmarkRun, variant: Variant) -> None:
    run.measure(variant)


@task(name="check-accuracy", task_run_name="check accuracy of {variant.name}", cache_policy=NO_CACHE)
def check_accuracy(run: BenchmarkRun, variant: Variant) -> None:
    run.check_accuracy(variant)


@task(name="explain", task_run_name="explain {variant.name}", cache_policy=NO_CACHE)
def explain(run: BenchmarkRun, variant: Variant) -> None:
    run.explain(variant)


def _parse_if_raw(run: BenchmarkRun, side: str) -> None:
    if run.has_raw_profile(side):
        try:
            parse_profile(run, side)
        except SideFault as fault:
            run.lose_profile(side, fault)
