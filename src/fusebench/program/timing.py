"""The program itself, run in turns with and without its recipes."""

import logging
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from fusebench import runs
from fusebench.config.measure import Measure
from fusebench.errors import FusebenchError
from fusebench.files import read_json, read_text
from fusebench.measure.statistics import MIN_ROUNDS, estimate, round_ratio
from fusebench.measure.verdict import speed_verdict
from fusebench.program.recipes import targets_of, variables_of
from fusebench.program.watching import PRINTED, Program
from fusebench.render.units import duration, plural
from fusebench.result import ProgramGain, WatchedProgram
from fusebench.worker.program.records import Target, TargetTimes

logger = logging.getLogger(__name__)

_MOST_PAIRS = 10
# A longer program is run only once on each side, which gives no interval.
_LONGEST_REPEATED_S = 120
_RECIPE_WARNING = re.compile(r"(?:recipe_parts/\S+ UserWarning: |UserWarning: (?=This (?:call|recipe) ))(.*)")


@dataclass(frozen=True)
class _Run:
    wall_s: float
    models: dict[str, TargetTimes]


def compare(program: Program, watched: WatchedProgram, measure: Measure, run_dir: Path) -> WatchedProgram:
    """Add the gains of the whole program and of its models' calls. The last run is without recipes."""
    plain, tuned = (targets_of(watched.models, run_dir, with_recipes) for with_recipes in (False, True))
    logs = {False: run_dir / runs.CAPTURE / "without.log", True: run_dir / runs.CAPTURE / "with.log"}

    def run(with_recipes: bool) -> _Run:
        return _run(program, tuned if with_recipes else plain, logs[with_recipes])

    is_long = watched.total_s > _LONGEST_REPEATED_S
    pairs = min(max(int(measure.budget_s / watched.total_s / 2), MIN_ROUNDS), _MOST_PAIRS)
    pairs = 1 if is_long else pairs
    logger.info(
        "Running the program %s with and without its recipes, which takes about %s",
        plural(pairs, "time"),
        duration((2 * pairs + (not is_long)) * watched.total_s),
    )
    sides: dict[bool, list[_Run]] = {False: [], True: []}
    with_recipes = True
    try:
        # This one fills the compilers' caches.
        first_s = None if is_long else run(True).wall_s
        for left in range(pairs, 0, -1):
            for with_recipes in (True, False) if left % 2 else (False, True):
                sides[with_recipes].append(run(with_recipes))
    except FusebenchError as error:
        # What it printed may be private, so that stays in its log.
        cause = str(error).partition(PRINTED)[0]
        fault = f"{'With' if with_recipes else 'Without'} its recipes: {cause} See {logs[with_recipes]}."
        if with_recipes:
            # The files that it writes are then the plain program's again.
            with suppress(FusebenchError):
                run(False)
        return watched.model_copy(update={"fault": fault})
    before, after = sides[False], sides[True]
    models = []
    for model in watched.models:
        if model.recipe:
            old, new = ([run.models[model.name] for run in side] for side in (before, after))
            gain = _gain([own["total_s"] for own in old], [own["total_s"] for own in new], measure)
            changes = {"gain": gain, "startup_s": median(own["startup_s"] for own in new)}
            model = model.model_copy(update=changes)
        models.append(model)
    return watched.model_copy(
        update={
            "models": models,
            "gain": _gain([run.wall_s for run in before], [run.wall_s for run in after], measure),
            "pairs": pairs,
            "first_run_s": first_s,
            "warnings": sorted(set(_RECIPE_WARNING.findall(read_text(logs[True], errors="replace")))),
        }
    )


def _run(program: Program, targets: list[Target], log: Path) -> _Run:
    with tempfile.TemporaryDirectory(dir=log.parent) as folder:
        log.unlink(missing_ok=True)
        wall_s = program.run({"targets": targets, "folder": folder}, log, variables_of(targets))
        records: list[dict[str, TargetTimes]] = [read_json(path) for path in Path(folder).glob("*.json")]
    models = {}
    for name in (target["name"] for target in targets):
        seen = [record[name] for record in records if name in record and record[name]["calls"]]
        if not seen:
            raise FusebenchError(f"No call of {name} was seen. The program must call it in every run.")
        models[name] = max(seen, key=lambda times: times["total_s"])
    return _Run(wall_s, models)


def _gain(before_s: Sequence[float], after_s: Sequence[float], measure: Measure) -> ProgramGain:
    rounds = [round_ratio([old], [new]) for old, new in zip(before_s, after_s, strict=True)]
    # The number of pairs was fixed in advance, so there are no early looks to allow for.
    gain = estimate(rounds, MIN_ROUNDS, last=True)
    return ProgramGain(
        verdict=speed_verdict(gain, measure.min_effect_pct),
        baseline_s=gain.baseline_s,
        variant_s=gain.variant_s,
        improvement_pct=gain.improvement_pct,
        ci_low_pct=gain.ci_low_pct,
        ci_high_pct=gain.ci_high_pct,
    )
