"""One whole trial without Prefect, and results that outlast an interrupted benchmark."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import trial
from fusebench.config.benchmark import UNCHANGED, BenchmarkConfig
from fusebench.config.validation import validate
from fusebench.files import write_json
from fusebench.result import Comparison

STEP = Path(__file__).with_name("timed_step.py").absolute()
RESULTS = STEP.parents[1] / "build" / "benchmarks"
"""Delete it to start afresh."""


def compared(variants: list[dict[str, Any]], folder: Path, /, **settings: Any) -> list[Comparison]:
    """The 30 ms step against each of these sets of parameters, on one thread, as `fusebench run` does it."""
    data = {
        "name": "step",
        "device": "cpu",
        "workload": {"kind": "python", "factory": f"{STEP}:build"},
        "variants": [{"name": f"v{at}", "params": params} for at, params in enumerate(variants)],
        "measure": {"budget_s": 60, "threads": 1},
    }
    config = validate(BenchmarkConfig, data | settings)
    bench = open_bench(config, runs.start_run("benchmark", config.name, config, folder))
    with working_files(bench):
        baseline = prepare(bench, UNCHANGED)
        reference = inspect(bench, baseline)
        return [trial(bench, reference, prepare(bench, one, baseline)) for one in config.variants]


def remembered(name: str, make: Callable[[], Any]) -> Any:
    """What `make` gave in an earlier, interrupted benchmark, or else what it gives now."""
    file = RESULTS / f"{name}.json"
    if not file.exists():
        write_json(file, make())
    return json.loads(file.read_text())


def one_run(name: str, **params: Any) -> dict[str, Any]:
    """The comparison of one variant, with the wall time that it took."""

    def make() -> dict[str, Any]:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            (found,) = compared([params], Path(folder))
        return found.model_dump(mode="json") | {"wall_s": time.monotonic() - start}

    result: dict[str, Any] = remembered(name, make)
    return result
