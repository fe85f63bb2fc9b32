"""From a search's best guess to a proved gain.

The best of many noisy looks is flattered by its luck. So nothing from the search is reported as the gain: the
exported code is checked on all inputs and timed in fresh processes, after every choice has been made.
"""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusebench import runs
from fusebench.benchmark import inspection
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import PLAIN, Stages, trial
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.tune import TuneConfig
from fusebench.config.validation import validate
from fusebench.config.variant import Variant
from fusebench.config.workload import merged
from fusebench.files import write_json
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault
from fusebench.result import Best, Comparison, Contribution
from fusebench.tune import recipe
from fusebench.tune.board import Board, Candidate
from fusebench.tune.fewer_steps import fewer_steps
from fusebench.tune.ledger import SEARCH_SHARE
from fusebench.tune.moves import environment_of, name_of, variant_of, written
from fusebench.tune.pruning import Pruned, prune

logger = logging.getLogger(__name__)

_MOST_ATTEMPTS = 3
# A look is noisy, so one a little under the least gain that matters may still be confirmed.
_WORTH_CONFIRMING = 0.75
_COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Refusal:
    reason: str
    blamed: Candidate
    """No candidate that holds all of these is tried again."""


def vet(bench: Bench, reference: Inspection, candidate: Candidate) -> Inspection | Refusal:
    """Check it on the inputs that the search did not see. If it fails, find the part to blame."""
    found = _checked(bench, reference, candidate)
    if isinstance(found, Inspection):
        return found
    parts = [frozenset({move}) for move in candidate] if len(candidate) > 1 else []
    faulty = (one for one in parts if isinstance(_checked(bench, reference, one, keep=False), str))
    return Refusal(found, next(faulty, candidate))


def _checked(
    bench: Bench, reference: Inspection, candidate: Candidate, keep: bool = True
) -> Inspection | str:
    side = prepare(bench, variant_of("the best candidate", candidate), reference.side)
    try:
        seen = inspection.inspect(bench, side, reference)
        checked = check_accuracy(bench, reference, seen)
        found: Inspection | str = seen if checked.status == "passed" else checked.detail.reason
    except SideFault as fault:
        found = fault.reason
    if isinstance(found, str) or not keep:
        bench.pool.release(side.name)
    return found


@dataclass(frozen=True)
class ProofStages:
    """The plain functions, or for a flow the tasks that wrap them."""

    vet: Callable[[Bench, Inspection, Candidate], Inspection | Refusal] = vet
    prune: Callable[[Bench, Board, Candidate, Inspection], Pruned] = prune
    trial: Stages = PLAIN


def confirm(config: TuneConfig, bench: Bench, baseline: Side, board: Board, stages: ProofStages) -> None:
    """Writes `best` and `recipe`, or else why there is none, to result.json."""
    hopes = worth_confirming(board, config.measure.min_effect_pct)
    if not (hopes and config.tune.confirm):
        runs.update_result(bench.run_dir, conclusion=_nothing_won(config, board))
        return
    params = merged(config.workload.params, config.tune.confirm_params)
    bench = bench.changed(workload=config.workload.model_copy(update={"params": params}))
    reference = inspection.inspect(bench, prepare(bench, UNCHANGED, baseline))
    refused: list[str] = []
    while hopes and len(refused) < _MOST_ATTEMPTS:
        candidate = hopes[0]
        logger.info("Confirming %s", name_of(candidate), extra={"progress": SEARCH_SHARE})
        found = _attempt(bench, reference, board, candidate, stages)
        if isinstance(found, Best):
            _record(bench, found, refused)
            return
        refused.append(f"{name_of(candidate)} was not confirmed. {found.reason}")
        logger.warning("%s", refused[-1])
        shutil.rmtree(bench.run_dir / recipe.FOLDER, ignore_errors=True)
        # Going on until one is timed as faster would bring the luck back, so only a fault earns a retry.
        rest = [candidate - found.blamed, *hopes] if found.blamed else []
        hopes = [one for one in rest if one and not found.blamed <= one]
    runs.update_result(bench.run_dir, conclusion="No gain was confirmed.", warnings=refused)


def worth_confirming(board: Board, least_pct: float) -> list[Candidate]:
    return [one.candidate for one in board.ranking if one.gain_pct >= _WORTH_CONFIRMING * least_pct]


def _nothing_won(config: TuneConfig, board: Board) -> str:
    if not config.tune.confirm:
        return "tune.confirm is false, so no gain is claimed."
    outcomes = {one.outcome for one in board.standings.values()}
    if "timed" in outcomes:
        return f"No candidate that passed the gate saved {config.measure.min_effect_pct:g}% of a step."
    if board.left_s <= 0 and outcomes <= {"unfinished"}:
        return "The budget ran out before any candidate was timed. Raise tune.budget_s."
    return "No candidate ran and passed the gate." if outcomes else "There was nothing to try."


def _attempt(
    bench: Bench, reference: Inspection, board: Board, candidate: Candidate, stages: ProofStages
) -> Best | Refusal:
    vetted = stages.vet(bench, reference, candidate)
    if isinstance(vetted, Refusal):
        return vetted
    try:
        pruned = stages.prune(bench, board, candidate, vetted)
    except SideFault as fault:
        return Refusal(fault.reason, candidate)
    logger.info("Timing the exported code of %s", name_of(pruned.candidate), extra={"progress": 0.9})
    comparison, startup_s = _time_exported(bench, reference, pruned, stages.trial)
    if comparison.verdict != "faster" or comparison.accuracy != "passed":
        faulty = comparison.accuracy != "passed" or comparison.improvement_pct is None
        return Refusal(comparison.reason, pruned.candidate if faulty else frozenset())
    return _best(bench, reference, pruned, comparison, startup_s)


def _time_exported(
    bench: Bench, reference: Inspection, pruned: Pruned, stages: Stages
) -> tuple[Comparison, float | None]:
    """Also what its first process spent before its first step was done, beyond what the baseline's did."""
    folder, candidate, known = bench.run_dir / recipe.FOLDER, pruned.candidate, pruned.seen
    facts = {"device": bench.device.kind, **runs.load_result(bench.run_dir).fingerprint}
    facts = {key: value for key, value in facts.items() if value is not None}
    env = recipe.write_recipe(
        folder, variant_of("-", candidate), known.recipe_calls, facts, reference.has_module
    )
    entry = [{"name": "recipe", "function": f"{folder / recipe.MODULE}:apply"}] if known.recipe_calls else []
    # Empty caches, so that the time to compile is what a new machine would see.
    caches = {name: str(bench.work / "compiled" / name) for name in _COMPILE_CACHES}
    data = {"name": recipe.FOLDER, "optimizations": entry, "env": env | caches}
    variant = validate(Variant, data | {"accuracy": variant_of("-", candidate).accuracy}, check_files=False)
    side = replace(prepare(bench, variant, reference.side), within=known.side.optimizations)
    inspected: list[Inspection] = []

    def inspect(bench: Bench, side: Side, reference: Inspection) -> Inspection:
        inspected.append(seen := stages.inspect(bench, side, reference))
        return replace(seen, proofs=known.proofs, precisions=seen.precisions | known.precisions)

    comparison = trial(bench, reference, side, replace(stages, inspect=inspect), time_wrong=False)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache, ignore_errors=True)
    return comparison, max(0.0, inspected[0].startup_s - reference.startup_s) if inspected else None


def _best(
    bench: Bench, reference: Inspection, pruned: Pruned, found: Comparison, startup_s: float | None
) -> Best:
    assert found.baseline_latency_s and found.variant_latency_s and startup_s is not None
    assert found.improvement_pct is not None
    contributions, saving_s = pruned.contributions, found.baseline_latency_s - found.variant_latency_s
    if len(pruned.candidate) == 1:
        gain = found.model_dump(include={"improvement_pct", "ci_low_pct", "ci_high_pct"})
        only = Contribution(part=name_of(pruned.candidate), kept=True, **gain)
        contributions = [only, *(one for one in contributions if not one.kept)]
    variant = variant_of("-", pruned.candidate)
    return Best(
        **dict(found),
        optimizations=list(map(written, variant.optimizations)),
        env=environment_of(pruned.candidate),
        name=name_of(pruned.candidate),
        speedup=100 / (100 - found.improvement_pct),
        startup_s=startup_s,
        break_even_steps=math.ceil(startup_s / saving_s) if saving_s > 0 else None,
        contributions=contributions,
        fewer_steps=fewer_steps(bench, reference, pruned.candidate, contributions),
    )


def _record(bench: Bench, best: Best, refused: list[str]) -> None:
    keys = {
        "improvement_pct",
        "ci_low_pct",
        "ci_high_pct",
        "speedup",
        "baseline_latency_s",
        "variant_latency_s",
    }
    facts = {"run_id": bench.run_dir.name, "workload": runs.load_result(bench.run_dir).workload}
    write_json(bench.run_dir / recipe.FOLDER / "confirmed.json", facts | best.model_dump(include=keys))
    # Among the comparisons too, which is where the history looks.
    comparison = Comparison(**{key: value for key, value in best if key in Comparison.model_fields})
    runs.update_result(
        bench.run_dir, best=best, comparisons=[comparison], recipe=recipe.FOLDER, warnings=refused
    )
