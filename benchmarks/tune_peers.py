"""`tune` on five real models, and each recipe in turns with what a user would otherwise try.

It takes about two hours, and resumes. `--pruna` names a virtual environment with pruna and without fusebench.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trials import RESULTS, remembered

import fusebench
from fusebench import processes, runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import trial
from fusebench.config.loading import config_from_data
from fusebench.config.measure import Measure
from fusebench.measure.conditions import with_conditions
from fusebench.measure.side import Side

HERE = Path(__file__).with_name("tuning").absolute()
MODELS = {
    "sana-video": "sana-video",
    "flan-t5-small": "google/flan-t5-small",
    "resnet-50": "microsoft/resnet-50",
    "vit-base": "google/vit-base-patch16-224",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
BY_HAND = ["channels_last", {"torch_compile": {"frozen": True}}]


def with_pruna(*algorithms: str) -> list[Any]:
    return [{"function": f"{HERE}/with_pruna.py:smash", "params": {"algorithms": algorithms}}]


PEERS = {
    "compile": ["torch_compile"],
    "autocast": ["autocast"],
    "autocast+compile": ["autocast", "torch_compile"],
    "pruna-compile": with_pruna("torch_compile"),
    "pruna-half": with_pruna("half"),
    "pruna-half+compile": with_pruna("half", "torch_compile"),
    "pruna-qkv": with_pruna("qkv_diffusers"),
    "pruna-qkv+compile": with_pruna("qkv_diffusers", "torch_compile"),
    "by-hand": BY_HAND,
}


def config_of(model: str) -> dict[str, Any]:
    hub = {"kind": "hub", "model": MODELS[model], "params": {"tokens": 32}}
    workload = {"kind": "sana-video"} if model == "sana-video" else hub
    return {"name": model, "device": "cpu", "workload": workload, "measure": {"threads": 1}}


def tuned(model: str, budget_s: float) -> dict[str, Any]:
    config = config_of(model) | {"flow": "tune", "tune": {"budget_s": budget_s}}
    return fusebench.run(config, out=RESULTS / "runs")


def beside(model: str, found: dict[str, Any], peer: str, pruna: Path) -> dict[str, Any]:
    """The peer as a variant of the recipe. Its output is not held against it."""
    recipe = {"name": "recipe", "function": f"{found['recipe']}/fusebench_recipe.py:apply"}
    variants = [
        {"name": "recipe", "optimizations": [recipe], "env": found["best"]["env"]},
        {
            "name": peer,
            "optimizations": PEERS[peer],
            "accuracy": "skip",
            "env": {"PRUNA_METRICS_ENABLED": "false"},
        },
    ]
    settings = {
        "variants": variants,
        "measure": {"threads": 1, "budget_s": 12, "max_processes": 3, "warmup_steps": 1, "min_turns": 2},
        "accuracy": {"calls": 2, "final_output": False},
        "profile": {"enabled": False},
    }
    config = config_from_data(config_of(model) | settings)
    with tempfile.TemporaryDirectory() as folder:
        bench = open_bench(config, runs.start_run("benchmark", model, config, folder))
        with working_files(bench):
            ours, theirs = (prepare(bench, one) for one in config.variants)
            if peer.startswith("pruna"):
                within = [{"name": "torch_compile"}] * ("compile" in peer)
                theirs = replace(theirs, python=str(pruna / "bin/python"), within=within)
            reference = inspect(bench, replace(ours, within=found["best"]["optimizations"]))
            return trial(bench, reference, theirs).model_dump(mode="json")


def alone(model: str, found: dict[str, Any], pruna: Path) -> dict[str, float]:
    side = Side("alone", "hub", Path(), env=found["best"]["env"])
    env = with_conditions(side, Measure(threads=1)).env
    command = [pruna / "bin/python", "-B", HERE / "alone.py", found["recipe"], MODELS[model]]
    done = processes.run(command, timeout_s=1800, env=env)
    assert done.ok, done.output
    return dict(json.loads(done.output.splitlines()[-1]))


def report(model: str, found: dict[str, Any], peers: list[str], pruna: Path) -> tuple[bool, bool]:
    """Whether the recipe is behind any peer, and whether it is ahead of all but the one by hand."""
    behind, ahead = False, True
    for peer in peers:
        one = remembered(f"tune-{model}-{peer}", partial(beside, model, found, peer, pruna))
        if one["improvement_pct"] is None:
            print(f"  {peer:20}does not run: {one['reason'][:120]}")
            continue
        ratio, low, high = (
            None if one[key] is None else 1 - one[key] / 100
            for key in ("improvement_pct", "ci_high_pct", "ci_low_pct")
        )
        interval = f"({low:.2f} to {high:.2f})" if low and high else "(too slow for an interval)"
        print(f"  {peer:20}takes {ratio:.2f} times as long as the recipe {interval}", flush=True)
        behind |= (high or ratio) < 1
        ahead &= peer == "by-hand" or (low or ratio) > 1
    return behind, ahead


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pruna", type=Path, required=True)
    parser.add_argument("--budget", type=float, default=600, help="seconds for each search")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options, rows = parser.parse_args(), []
    for model in options.models:
        found = remembered(f"tune-{model}", partial(tuned, model, options.budget))
        if not (best := found["best"]):
            print(f"{model}: {found['conclusion']}")
            rows.append((True, False))
            continue
        print(
            f"{model}: {best['speedup']:.2f}x with {best['name']}, of {len(found['trials'])} trials",
            flush=True,
        )
        peers = [
            peer for peer in options.peers if model == "sana-video" or not ("qkv" in peer or "hand" in peer)
        ]
        if peers:
            rows.append(report(model, found, peers, options.pruna.absolute()))
            there = remembered(f"tune-{model}-alone", partial(alone, model, found, options.pruna.absolute()))
            print(
                f"  without fusebench: {there['speedup']:.2f}x, relative L2 error {there['relative_l2']:.1e}"
            )
    behind, ahead = (sum(row[at] for row in rows) for at in (0, 1))
    print(f"Behind a peer on {behind} models (target: 0), and ahead of all on {ahead} (target: 3 of 5)")
    return int(bool(behind) or ahead < 3 / 5 * len(rows))


if __name__ == "__main__":
    sys.exit(main())
