"""Writes a candidate's recipe, times that code in fresh processes, and hands it over only if it is faster."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

from fusebench import runs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import Stages, trial
from fusebench.config.validation import validate
from fusebench.config.variant import Variant
from fusebench.files import write_json
from fusebench.measure.side import Side
from fusebench.result import Best, Comparison, Contribution, TuneResult, WorkloadInfo
from fusebench.secrets import mask_data
from fusebench.tune import recipe
from fusebench.tune.command_script import write_script
from fusebench.tune.fewer_steps import fewer_steps
from fusebench.tune.pruning import Pruned
from fusebench.tune.screening import MISSES_LIMITS, misses_limits
from fusebench.tune.space import environment_of, name_of, variant_of, written

RECIPE, QUICK = recipe.FOLDER, "recipe_quick_start"
_COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_GAIN = {"improvement_pct", "ci_low_pct", "ci_high_pct"}
# A whole prompt in Chinese has no space either.
_ONE_WORD = re.compile(r"\w+", re.ASCII)


def export_if_faster(
    bench: Bench, reference: Inspection, pruned: Pruned, vetted: Inspection, stages: Stages, name: str
) -> Best | Comparison:
    """The run's folder gets the recipe and its zip only once they are confirmed."""
    draft, result = bench.work / "recipes" / name, runs.load_result(bench.run_dir, TuneResult)
    facts = {"device": bench.device.kind, **result.fingerprint}
    facts = {key: value for key, value in facts.items() if value is not None}
    variant = variant_of(name, pruned.candidate)
    env = recipe.write_recipe(draft, variant, vetted.recipe_calls, facts, reference.has_module)
    comparison, startup_s = _time(bench, reference, vetted, stages, draft, env)
    if comparison.verdict != "faster" or comparison.accuracy != "passed":
        return comparison
    best = _best(bench, reference, pruned, comparison, startup_s)
    if misses_limits(comparison.requests):
        return comparison.model_copy(update={"reason": MISSES_LIMITS})
    if command := vetted.side.launcher.command_line(vetted.side.params):
        best = best.model_copy(update={"command": mask_data(command)})
        write_script(draft, command, bench.config.workload.env | variant.env, vetted.side)
    figures = best.model_dump(include=_GAIN | {"speedup", "baseline_latency_s", "variant_latency_s"})
    about = {"run_id": bench.run_dir.name, "workload": result.workload and fit_to_ship(result.workload)}
    write_json(draft / "confirmed.json", mask_data(about) | figures)
    for cache in list(draft.rglob("__pycache__")):
        shutil.rmtree(cache)
    archive = Path(shutil.make_archive(str(draft), "zip", draft.parent, name))
    for made in (draft, archive):
        made.replace(bench.run_dir / made.name)
    return best


def fit_to_ship(workload: WorkloadInfo) -> WorkloadInfo:
    """Keep its sizes and its settings of one word. Other text may be a prompt, a path or a command."""
    params = {
        key: value
        for key, value in workload.params.items()
        if isinstance(value, int | float) or (isinstance(value, str) and _ONE_WORD.fullmatch(value))
    }
    path = Path(workload.model or "")
    model = path.name if path.is_absolute() else workload.model
    return workload.model_copy(update={"model": model, "params": params, "media": []})


def _time(
    bench: Bench, reference: Inspection, vetted: Inspection, stages: Stages, folder: Path, env: dict[str, str]
) -> tuple[Comparison, float]:
    """Also return by how much its first process was later than the baseline's with its first result."""
    entry = [{"name": "recipe", "function": f"{folder / recipe.MODULE}:apply"}] if vetted.recipe_calls else []
    # Empty caches, so that the time to start is what a new machine would see.
    caches = {name: str(bench.work / "compiled" / folder.name / name) for name in _COMPILE_CACHES}
    shutil.rmtree(bench.work / "compiled", ignore_errors=True)
    data: dict[str, object] = {"name": folder.name, "optimizations": entry, "env": env | caches}
    data["params"] = vetted.side.variant.params
    variant = validate(Variant, data | {"accuracy": vetted.side.variant.accuracy}, check_files=False)
    side = replace(prepare(bench, variant, reference.side), within=vetted.side.optimizations)
    startups_s = []

    def inspect(bench: Bench, side: Side, reference: Inspection) -> Inspection:
        inspection = stages.inspect(bench, side, reference)
        startups_s.append(inspection.startup_s - reference.startup_s)
        return replace(inspection, proofs=vetted.proofs, precisions=inspection.precisions | vetted.precisions)

    comparison = trial(bench, reference, side, replace(stages, inspect=inspect), time_wrong=False)
    return comparison, max([0.0, *startups_s])


def _best(bench: Bench, reference: Inspection, pruned: Pruned, found: Comparison, startup_s: float) -> Best:
    assert found.baseline_latency_s and found.variant_latency_s and found.measurement
    assert found.improvement_pct is not None
    # It is one noisy difference, and a first start is never quicker than a later one.
    startup_s = max(startup_s, found.measurement.restart_s or 0)
    contributions, saving_s = pruned.contributions, found.baseline_latency_s - found.variant_latency_s
    if len(pruned.candidate) == 1:
        only = Contribution(part=name_of(pruned.candidate), kept=True, **found.model_dump(include=_GAIN))
        contributions = [only, *(part for part in contributions if not part.kept)]
    return Best(
        **dict(found),
        optimizations=list(map(written, variant_of("-", pruned.candidate).optimizations)),
        env=environment_of(pruned.candidate),
        params=variant_of("-", pruned.candidate).params,
        name=name_of(pruned.candidate),
        speedup=100 / (100 - found.improvement_pct),
        startup_s=startup_s,
        restart_s=found.measurement.restart_s,
        break_even_steps=math.ceil(startup_s / saving_s) if saving_s > 0 else None,
        contributions=contributions,
        fewer_steps=fewer_steps(bench, reference, pruned.candidate, contributions),
    )
