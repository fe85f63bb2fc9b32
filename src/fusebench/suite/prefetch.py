"""Everything that a job would download, fetched without running it or taking a device."""

from dataclasses import dataclass, field

from fusebench.config.base import JobConfig
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.suite import SuiteConfig
from fusebench.config.validation import validate
from fusebench.config.workload import merged
from fusebench.sources.assets import fetch_assets
from fusebench.sources.checkout import fetch_source
from fusebench.suite.matrix import load_models, plan_cells


@dataclass(frozen=True)
class FetchedSource:
    url: str
    ref: str
    commit: str | None


@dataclass(frozen=True)
class FetchedWeights:
    name: str
    path: str


@dataclass(frozen=True)
class Fetched:
    sources: list[FetchedSource] = field(default_factory=list)
    weights: list[FetchedWeights] = field(default_factory=list)


def prefetch(config: JobConfig) -> Fetched:
    benchmarks = _benchmarks(config)
    return Fetched(
        list(dict.fromkeys(source for benchmark in benchmarks for source in _sources(benchmark))),
        list(dict.fromkeys(weights for benchmark in benchmarks for weights in _weights(benchmark))),
    )


def _benchmarks(config: JobConfig) -> list[BenchmarkConfig]:
    if isinstance(config, SuiteConfig):
        return [validate(BenchmarkConfig, data) for _, data in plan_cells(config, load_models(config))]
    return [config] if isinstance(config, BenchmarkConfig) else []


def _sources(config: BenchmarkConfig) -> list[FetchedSource]:
    source = config.source
    if source is None:
        return []
    refs = dict.fromkeys([None, *(variant.ref for variant in config.variants)])
    return [FetchedSource(source.url, ref or source.ref, fetch_source(source, ref).commit) for ref in refs]


def _weights(config: BenchmarkConfig) -> list[FetchedWeights]:
    workload, kind, fetched = config.workload, config.workload.definition, []
    for changes in ({}, *(variant.params for variant in config.variants)):
        params = kind.for_prefetch(kind.complete(merged(workload.params, changes)))
        local, model = fetch_assets(workload.kind, params, workload.model, config.python)
        fetched += [FetchedWeights(params[key], local[key]) for key in kind.weight_keys(params)]
        if workload.model and model:
            fetched.append(FetchedWeights(workload.model, model))
    return fetched
