"""What to do after each answer of a benchmark, a tuning or a suite."""

from collections.abc import Iterable
from pathlib import Path

from fusebench.render.document import Linked, Text, href, next_step
from fusebench.result import BenchmarkResult, Comparison, Result, TuneResult, WatchedProgram

_NAMED = 3
_SEARCH = "`fusebench tune` on the same config searches for more."
# By verdict, most pressing first.
_ADVICE = {
    "wrong": "Do not use {names}: the output is wrong, whatever the speed.",
    "failed": "Mend what stopped {names}, then go on with `fusebench rerun {run} --resume`.",
    "not_applied": "Nothing was changed by {names}. Check that the optimisation suits this model and device.",
    "unchecked": "Check the output of {names} before you use the gain.",
    "faster": "Use {names}.",
    "slower": "Leave out {names}.",
    "inconclusive": "Measure {names} for longer: `fusebench rerun {run} --set measure.budget_s=SECONDS`.",
    "equivalent": "There is no need for {names}.",
    "not_timed": "To time {names}, give the config to `fusebench run`.",
}


def after_verdicts(result: Result, verdicts: Iterable[tuple[str, str, str]]) -> str:
    """Write a sentence for each verdict that occurs. An entry is a name, its verdict and its accuracy."""
    found: dict[str, list[str]] = {}
    for name, verdict, accuracy in verdicts:
        found.setdefault("unchecked" if verdict == "faster" and accuracy != "passed" else verdict, []).append(
            name
        )
    return " ".join(
        advice.format(names=_listed(found[verdict]), run=result.run_id)
        for verdict, advice in _ADVICE.items()
        if verdict in found
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def after_benchmark(result: BenchmarkResult) -> list[Text]:
    if result.status != "finished":
        return _resume(result)
    text = after_verdicts(
        result, ((each.variant, each.verdict, each.accuracy) for each in result.comparisons)
    )
    if {each.verdict for each in result.comparisons} <= {"faster", "slower", "equivalent"}:
        text = f"{text} {_SEARCH}".strip()
    return [next_step(text, *_logs(result.comparisons))]


def _logs(comparisons: Iterable[Comparison]) -> list[Linked]:
    return [Linked(f"The log of {each.variant}", href(each.log)) for each in comparisons if each.log]


def after_tuning(result: TuneResult, run_dir: Path) -> list[Text]:
    if result.status != "finished":
        return _resume(result)
    if result.best and result.recipe:
        archive = f"{result.recipe}.zip"
        download = Linked("Download the recipe", href(archive) if (run_dir / archive).is_file() else "")
        return [next_step("Add the recipe to your program, as the section Recipe shows.", download)]
    if any(each.verdict in ("wrong", "failed") for each in result.comparisons):
        return [next_step("Leave the faulty optimisation out, and search again.", *_logs(result.comparisons))]
    again = f"`fusebench rerun {result.run_id} --set"
    if any(trial.outcome == "faster" for trial in result.trials):
        return [
            next_step(
                f"Confirm it, on an idle device: {again} tune.confirm=true`.", *_logs(result.comparisons)
            )
        ]
    if result.search and result.search.not_reached:
        return [next_step(f"Search for longer: {again} tune.budget_s=SECONDS --resume`.")]
    return [next_step("See under Search why each optimisation was left alone, or add variants of your own.")]


def after_program(result: TuneResult, program: WatchedProgram) -> list[Text]:
    if result.status != "finished" or program.fault:
        return [next_step("Mend the fault above, and tune the program again.")]
    if not any(model.recipe for model in program.models):
        return [next_step("Open a model's search to see what was tried, and why nothing was kept.")]
    if program.gain and program.gain.verdict == "faster":
        return [next_step("Add the lines under Recipes to your program.")]
    return [
        next_step("The whole program is not shown to gain. Try the lines under Recipes before you ship them.")
    ]


def _resume(result: Result) -> list[Text]:
    when = "If it was killed, go" if result.status == "running" else "Go"
    return [next_step(f"{when} on with `fusebench rerun {result.run_id} --resume`.")]
