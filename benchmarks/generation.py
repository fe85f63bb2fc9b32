"""Recipes for text generation beside transformers in fp32 and llama.cpp, on prompts that they did not see.

All arms of a case take turns on one thread, through the model's own `generate`. Finished cases and compiled
code are kept in --folder, so it resumes. All cases take about twenty minutes. The case `tuning` tunes the
preset, takes up to twice --budget-s, and runs only when it is named.

llama.cpp must be built for the processor. A generic build, as conda-forge's, is several times slower in Q8_0.
"""

import argparse
import copy
import json
import runpy
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from fusebench.config.variant import Variant
from fusebench.tune.recipe import MODULE, write_recipe
from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.workloads.base import Workload

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_KL = 0.03
TOPICS = [
    *(
        "why the sky is blue",
        "how to make a good cup of tea",
        "what a lighthouse is for",
        "how bees find flowers",
    ),
    *("why bread rises", "how a bicycle stays upright", "what causes the tides", "how to learn a language"),
    *("why leaves turn red", "how a compass works", "what a library is for", "how rain forms"),
    *("why ice floats", "how to plant a tree", "what a map shows", "how birds fly"),
]
QUESTIONS = [f"Explain in detail {topic}." for topic in TOPICS]
PARAGRAPHS = [
    "The museum opens at nine in the morning and closes at six in the evening. Visitors can by tickets at "
    "the main entrance or on the website. Children under twelve must be accompanied by an adult. The cafe "
    "on the second floor serves hot drinks and light meals, and there is a small shop next to teh exit that "
    "sells books.",
    "Our team finished the first version of the report on Monday and sent it to the client on Tuesday. They "
    "asked for two more charts and a shorter summary. We beleive that the changes will take about three "
    "days, so the final version should be ready before the end of next week. Please tell me if you have any "
    "other questoins.",
    "The river starts in the mountains in the north of the country and flows south for about four hundred "
    "kilometres. Many small towns where built along its banks, because the water was used to power mills. "
    "Today it is popular with walkers and cyclists, who follow the old path from the source all the way to "
    "the see.",
    "To install the printer, first remove all the tape from the paper tray and connect the power cable. "
    "Then press the button on the front and wait untill the green light stops blinking. Open the settings "
    "on your computer, choose the printer from the list, and print a test page to make shure that "
    "everything works as expected.",
]
CORRECTIONS = [
    f"Correct the spelling in this text, and write out the whole text:\n\n{text}" for text in PARAGRAPHS
]
INT8 = {"int8_weights": {"weights_only": True}}
ARMS = {"lossless": ["static_cache"], "int8": [INT8, "static_cache"]}


@dataclass(frozen=True)
class Case:
    model: str
    prompts: list[str] = field(default_factory=lambda: QUESTIONS)
    """The recipes are made on the first batch, and timed on the others."""
    batch: int = 1
    new_tokens: int = 64
    arms: dict = field(default_factory=lambda: ARMS)
    targets: dict = field(
        default_factory=lambda: {("lossless", "transformers"): 1, ("int8", "transformers"): 1}
    )
    """The least speed-up of an arm over another."""


CASES = {
    "smollm2": Case(
        SMOL,
        targets={("lossless", "transformers"): 2.5, ("int8", "transformers"): 4, ("int8", "llama.cpp"): 1},
    ),
    "quoting": Case(
        SMOL,
        CORRECTIONS,
        new_tokens=96,
        arms={"int8": ARMS["int8"], "lookup": [INT8, "prompt_lookup", "static_cache"]},
        targets={("lookup", "llama.cpp"): 2},
    ),
    "batch8": Case(SMOL, batch=8, new_tokens=32),
    "distilgpt2": Case("distilbert/distilgpt2"),
    "flan-t5": Case("google/flan-t5-small"),
    "whisper": Case("openai/whisper-tiny", new_tokens=48),
}


def load(case):
    config = transformers.AutoConfig.from_pretrained(case.model)
    return (
        getattr(transformers, config.architectures[0]).from_pretrained(case.model, dtype=torch.float32).eval()
    )


def batches_of(case):
    """Returns the arguments of `generate`. Only a correction may end by itself."""
    settings = {"max_new_tokens": case.new_tokens, "do_sample": False}
    if "whisper" in case.model:
        settings["min_new_tokens"] = case.new_tokens
        # Its time does not depend on what is said.
        noise = (torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(seed)) for seed in range(4))
        return [{"input_features": 0.3 * features, "language": "en", **settings} for features in noise]
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = case.prompts
    if tokenizer.chat_template:
        turns = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    rows = (texts[start : start + case.batch] for start in range(0, len(texts), case.batch))
    settings["pad_token_id"] = tokenizer.pad_token_id
    settings |= {} if case.prompts is CORRECTIONS else {"eos_token_id": None}
    return [{**tokenizer(row, return_tensors="pt", padding=True), **settings} for row in rows]


def with_recipe(model, inputs, entries, folder, plans):
    """Returns a copy of the model with the exported recipe, and the seconds until its first text."""
    if not (folder / "variant.yaml").exists():
        variant, step = Variant(name="v", optimizations=entries), lambda: model.generate(**inputs)
        options = [entry.model_dump() for entry in variant.optimizations]
        side = LoadedSide(Workload(lambda: step, step, model), create_backend("cpu"), options, plans)
        write_recipe(
            folder, variant, [call for entry in side.optimizations for call in entry.steps], {}, True
        )
        side.close()
    model, start = copy.deepcopy(model), time.perf_counter()
    runpy.run_path(str(folder / MODULE))["apply"](model).generate(**inputs)
    return model, time.perf_counter() - start


class Watcher:
    """A logits processor that notes the time and the scores of each token. With `fed`, it forces those."""

    def __init__(self, fed=None):
        self.fed, self.times, self.scores = fed, [], []

    def __call__(self, ids, scores):
        self.times.append(time.perf_counter())
        self.scores.append(scores)
        if self.fed is None:
            return scores
        return torch.full_like(scores, -torch.inf).scatter_(1, self.fed[:, [len(self.times) - 1]], 0.0)


def write(model, inputs, fed=None):
    watcher, start = Watcher(fed), time.perf_counter()
    limit = {} if fed is None else {"max_new_tokens": fed.shape[1]}
    model.generate(**inputs | limit, logits_processor=transformers.LogitsProcessorList([watcher]))
    total_s, scores = time.perf_counter() - start, torch.stack(watcher.scores, 1)
    return {"first_s": watcher.times[0] - start, "total_s": total_s, "tokens": scores.shape[1]}, scores


def divergence(expected, found):
    ours, theirs = expected.log_softmax(-1), found.log_softmax(-1)
    return float((ours.exp() * (ours - theirs).nan_to_num(0)).sum(-1).mean())


def llama_cpp(asked, prompt_tokens, new_tokens):
    """llama-bench reads a prompt and decodes, without choosing tokens."""
    sizes = ["-p", "0", "-n", "0", "-pg", f"{prompt_tokens},{new_tokens - 1}"]
    command = [asked.llama_bench, "-m", asked.gguf, *sizes, "-t", "1", "-r", "1", "-o", "json"]
    (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {"total_s": row["avg_ns"] / 1e9, "tokens": new_tokens}


def measure(name, asked):
    case, folder = CASES[name], asked.folder / name
    plain, (seen, *unseen) = load(case), batches_of(case)
    arms, rows = {"transformers": plain}, {"transformers": {}}
    for arm, entries in case.arms.items():
        if not asked.arms or arm in asked.arms:
            plans = PlanStore(asked.folder / "compiled", {"case": name})
            arms[arm], start_s = with_recipe(plain, seen, entries, folder / arm, plans)
            rows[arm] = {"start_s": start_s}
    turns = []
    for number in range(asked.turns):
        inputs = unseen[number % len(unseen)]
        order = list(arms)[:: -1 if number % 2 else 1]
        written = {arm: write(arms[arm], inputs) for arm in order}
        turns.append({arm: times for arm, (times, _) in written.items()})
        expected = written["transformers"][1]
        if asked.llama_bench and case.model == SMOL and case.batch == 1:
            turns[-1]["llama.cpp"] = llama_cpp(asked, inputs["input_ids"].shape[1], expected.shape[1])
        for arm in list(arms)[1:] if number < len(unseen) else ():
            found = write(arms[arm], inputs, expected.argmax(-1))[1]
            rows[arm].setdefault("kl", []).append(divergence(expected, found))
    return {"arms": rows, "turns": turns}


def ratio(turns, arm, other, key="total_s"):
    """Returns the median speed-up over the turns, with the least and the greatest."""

    def cost(times):
        return times[key] / (times["tokens"] if key == "total_s" else 1)

    ratios = [cost(turn[other]) / cost(turn[arm]) for turn in turns]
    return statistics.median(ratios), min(ratios), max(ratios)


def report(name, result):
    case, turns, met = CASES[name], result["turns"], True
    for arm in turns[0]:
        rate = statistics.median(case.batch * turn[arm]["tokens"] / turn[arm]["total_s"] for turn in turns)
        line = f"{name}, {arm}: {rate:.0f} tokens a second with the prompt"
        if row := result["arms"].get(arm):
            kl, first = statistics.mean(row["kl"]), ratio(turns, arm, "transformers", "first_s")[0]
            line += (
                f", KL {kl:.2g}, first token {first:.2f}x as quick, first text after {row['start_s']:.1f} s"
            )
            met &= kl <= (1e-4 if arm == "lossless" else MOST_KL) and first >= 0.95
        print(line)
    for (arm, other), least in case.targets.items():
        if arm in turns[0] and other in turns[0]:
            median, low, high = ratio(turns, arm, other)
            print(f"{name}, {arm} over {other}: {median:.2f}x ({low:.2f} to {high:.2f}), target {least}x")
            met &= median >= least
        else:
            print(f"{name}, {arm} over {other}: not measured")
    return met


def tuning(asked):
    settings = [f"tune.budget_s={asked.budget_s}", "tune.allow=lossy", f"accuracy.max_kl={MOST_KL}"]
    settings.append("measure.threads=1")
    command = [
        sys.executable,
        "-m",
        "fusebench",
        "tune",
        "generate",
        "--json",
        *(f"--set={x}" for x in settings),
    ]
    start = time.perf_counter()
    best = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["best"]
    return {"best": best, "total_s": time.perf_counter() - start, "budget_s": asked.budget_s}


def report_tuning(result):
    best = result["best"] or {}
    found = {key: best.get(key) for key in ("optimizations", "speedup", "restart_s")}
    print(f"tuning: {result['total_s']:.0f} s for a budget of {result['budget_s']} s. {found}")
    return bool(best) and result["total_s"] <= 2 * result["budget_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "tuning"], default=list(CASES))
    parser.add_argument("--arms", nargs="+", help="only these recipes: lossless, int8, lookup")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--budget-s", type=int, default=600)
    parser.add_argument("--llama-bench", help="the path of llama.cpp's llama-bench")
    parser.add_argument("--gguf", help="SmolLM2-135M-Instruct in Q8_0")
    parser.add_argument("--folder", type=Path, default=Path("build/generation"))
    asked = parser.parse_args()
    if bool(asked.llama_bench) != bool(asked.gguf):
        parser.error("--llama-bench and --gguf go together")
    asked.folder = asked.folder.absolute()
    asked.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    met = []
    for name in asked.cases:
        file = asked.folder / f"{'-'.join([name, *(asked.arms or ())])}.json"
        if not file.exists():
            file.write_text(json.dumps(tuning(asked) if name == "tuning" else measure(name, asked)))
        result = json.loads(file.read_text())
        met.append(report_tuning(result) if name == "tuning" else report(name, result))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
