"""`tune` on real models, and each recipe in turns with what a user would pick instead.

Every arm has the same inputs, one thread and one limit on the relative L2 error of each output. Each model is
tuned twice: without int8, and with it. `sentiment` is judged by its right answers instead.
It resumes. One cell takes a few minutes:

    tune_peers.py --models minilm --allow lower_precision --budget 90 --processes 1 --peers eager ov-fp32
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

from scipy.special import stdtrit
from trials import RESULTS, remembered

import fusebench
from fusebench import processes

HERE = Path(__file__).with_name("tuning").absolute()
MIXED_LENGTHS = ["minilm", "distilbert"]
MODELS = ["sana-video", "resnet-50", "vit", "whisper-encoder", *MIXED_LENGTHS]
COMPILERS = ["compile", "compile-autocast"]
PEERS = {"lower_precision": ["eager", "ort-fp32", "ov-fp32", "ov-bf16"]}
PEERS["lossy"] = [*PEERS["lower_precision"], "ort-int8", "ov-fp32-int8", "ov-bf16-int8"]
LEAST_ON_TEXT = {"lower_precision": 1.5, "lossy": 2}
LEAST_MEAN, MOST_DROP, UNSEEN_EXAMPLES = 1.3, 0.01, 1000

Arms = dict[str, dict[str, Any]]
Lead = tuple[float, float, float]
"""How many times as fast as another arm the recipe is, and the 95% interval."""


def slug(*parts: object) -> str:
    return re.sub(r"[^\w.]+", "-", " ".join(map(str, parts)))


def tuned(model: str, allow: str, options: argparse.Namespace, by_answers: bool = False) -> dict[str, Any]:
    functions = f"{HERE}/peer_models.py"
    accuracy: dict[str, Any] = {"max_relative_l2": options.limit}
    if by_answers:
        accuracy["evaluate"] = {"function": f"{functions}:right_answers", "max_drop": MOST_DROP}
    elif allow == "lossy":
        accuracy["quality"] = {"function": f"{functions}:relative_l2", "max": options.limit}
    config = {
        "flow": "tune",
        "name": slug(model, allow),
        "device": "cpu",
        "workload": {"kind": "python", "factory": f"{functions}:build", "params": {"name": model}},
        "accuracy": accuracy,
        "measure": {"threads": 1},
        "tune": {"budget_s": options.budget, "allow": allow, "skip": options.skip},
    }
    name = slug("tune", model, allow, options.limit, options.budget, *options.skip, *["answers"] * by_answers)
    found: dict[str, Any] = remembered(name, partial(fusebench.run, config, out=RESULTS / "runs"))
    best = found["best"]
    told = f"{best['speedup']:.2f}x with {best['name']}" if best else found["conclusion"]
    print(f"{model}, {allow}: {told}, after {len(found['trials'])} trials", flush=True)
    return found


def in_turns(
    model: str, recipes: dict[str, Any], peers: list[str], options: argparse.Namespace, unseen: int = 0
) -> list[Arms]:
    """Return what each fresh process has measured."""
    request = {
        "model": model,
        "recipes": {name: found["recipe"] for name, found in recipes.items()},
        "peers": peers,
        "cache": str(RESULTS / "peers" / slug(model)),
        "seconds": options.seconds,
    }
    env = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **recipes["recipe"]["best"]["env"]}
    core = ["taskset", "-c", str(max(os.sched_getaffinity(0)))]

    def measure(number: int) -> Any:
        asked = json.dumps(request | {"unseen": 0 if number else unseen})
        done = processes.run([*core, sys.executable, HERE / "peer_arms.py", asked], timeout_s=3600, env=env)
        assert done.ok, done.output
        return json.loads(next(line for line in reversed(done.output.splitlines()) if line.startswith("{")))

    run = Path(recipes["recipe"]["run_dir"]).name
    return [
        remembered(slug("turns", run, *peers, number), partial(measure, number))
        for number in range(options.processes)
    ]


def lead_over(peer: str, measured: list[Arms]) -> Lead:
    """The interval is over the processes. With only one it is over its turns, and too narrow."""
    turns = [
        [
            math.log(theirs / ours)
            for ours, theirs in zip(arms["recipe"]["steps_s"], arms[peer]["steps_s"], strict=False)
        ]
        for arms in measured
    ]
    samples = list(map(statistics.median, turns)) if len(turns) > 1 else turns[0]
    mean, count = statistics.fmean(samples), len(samples)
    half = stdtrit(count - 1, 0.975) * statistics.stdev(samples) / math.sqrt(count) if count > 1 else math.inf
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)


def show(name: str, measured: list[Arms], remark: str) -> Lead:
    lead = lead_over(name, measured)
    step_ms = 1000 * statistics.median(step for arms in measured for step in arms[name]["steps_s"])
    times = "" if name == "recipe" else "the recipe is {:.2f}x ({:.2f} to {:.2f})".format(*lead)
    print(f"  {name:18}{step_ms:9,.1f} ms   {remark:28}{times}", flush=True)
    return lead


def cell(model: str, allow: str, options: argparse.Namespace) -> Lead:
    """Return the recipe's lead over the best peer that keeps the limit. A recipe that does not has none."""
    found = tuned(model, allow, options)
    if not found["best"]:
        return 0, 0, 0
    measured = in_turns(model, {"recipe": found}, options.peers or PEERS[allow] + COMPILERS, options)
    leads = {}
    for name, arm in measured[0].items():
        if faults := [arms[name]["fault"] for arms in measured if "fault" in arms[name]]:
            print(f"  {name:18}does not run: {faults[0]}")
            if name == "recipe":
                return 0, 0, 0
            continue
        passes = arm["error"] <= options.limit
        lead = show(name, measured, f"error {arm['error']:.1e}{'' if passes else ', wrong'}")
        leads |= {name: lead} if passes else {}
    return min(leads.values()) if leads.pop("recipe", None) else (0, 0, 0)


def sentiment(options: argparse.Namespace) -> bool:
    allowed = {"recipe": "lossy", "16-bit recipe": "lower_precision"}
    recipes = {name: tuned("distilbert", allow, options, name == "recipe") for name, allow in allowed.items()}
    if not all(found["best"] for found in recipes.values()):
        return False
    measured = in_turns("distilbert", recipes, ["eager"], options, UNSEEN_EXAMPLES)
    scores = {name: arm["score"] for name, arm in measured[0].items()}
    leads = {name: show(name, measured, f"{score:.1%} of unseen right") for name, score in scores.items()}
    lead, drop = leads["16-bit recipe"][0], scores["eager"] - scores["recipe"]
    print(
        f"Sentiment: {lead:.2f}x its 16-bit recipe (target: {LEAST_MEAN}), a drop of {drop:.1%} (limit: 1%)"
    )
    return lead >= LEAST_MEAN and drop <= MOST_DROP + 1e-6


def summary(allow: str, leads: dict[str, Lead]) -> bool:
    behind = [model for model, (_, _, high) in leads.items() if high < 1]
    mean = math.prod(lead for lead, _, _ in leads.values()) ** (1 / len(leads))
    on_text = {model: leads[model][0] for model in MIXED_LENGTHS if model in leads}
    print(
        f"{allow}: over the best peer, "
        + ", ".join(f"{model} {lead[0]:.2f}x" for model, lead in leads.items())
    )
    print(f"  Geometric mean {mean:.2f}x (target: {LEAST_MEAN}). Behind on {', '.join(behind) or 'none'}.")
    print(f"  The target on text of mixed length is {LEAST_ON_TEXT[allow]}x.")
    return (
        not behind and mean >= LEAST_MEAN and all(lead >= LEAST_ON_TEXT[allow] for lead in on_text.values())
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = f"of {', '.join(MODELS)} and sentiment; or text:NAME or image:NAME for a model on the hub"
    parser.add_argument("--models", nargs="+", default=[*MODELS, "sentiment"], help=known)
    parser.add_argument("--allow", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--budget", type=float, default=300, help="seconds for each search")
    parser.add_argument("--limit", type=float, default=0.05, help="the most relative L2 error")
    parser.add_argument("--skip", nargs="*", default=[], help="entries that the search leaves out")
    parser.add_argument("--processes", type=int, default=3, help="in which the arms take turns")
    parser.add_argument("--seconds", type=float, default=15, help="of turns in each process")
    parser.add_argument("--peers", nargs="+", choices=PEERS["lossy"] + COMPILERS, help="by default, all")
    options = parser.parse_args()
    models = [model for model in options.models if model != "sentiment"]
    leads = {allow: {model: cell(model, allow, options) for model in models} for allow in options.allow}
    met = [sentiment(options)] if "sentiment" in options.models else []
    met += [summary(allow, found) for allow, found in leads.items() if found]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
