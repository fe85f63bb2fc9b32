"""`fusebench tune ddpm-cifar10` against bf16 and fewer steps, on seeds that the tuning did not see.

All arms draw each picture in turn, in one process and on one thread, through diffusers alone. It needs the
hub extra. The tuning takes about twice its budget, and each seed about 30 s. Both are kept, so it resumes.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from trials import RESULTS, remembered

from fusebench.files import safe_name
from fusebench.kinds.pipeline.scores import psnr

MODEL, STEPS, FEWER_STEPS = "google/ddpm-cifar10-32", 50, 17
FIRST_SEED = 2000
LIMIT_DB, TARGET = 30, 8


def tuned(budget_s, settings):
    settings = [f"tune.budget_s={budget_s}", "measure.threads=1", "device=cpu", *settings]
    command = [
        sys.executable,
        "-m",
        "fusebench",
        "tune",
        "ddpm-cifar10",
        "--json",
        "--out",
        RESULTS / "pictures",
    ]
    start = time.monotonic()
    printed = subprocess.check_output([*command, *(f"--set={setting}" for setting in settings)])
    return json.loads(printed) | {"wall_s": time.monotonic() - start}


def sampler(steps=STEPS, scheduler="DDIMScheduler", bf16=False, recipe=None):
    pipeline = diffusers.DDPMPipeline.from_pretrained(MODEL)
    pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    if recipe:
        recipe.warm_up(recipe.apply(pipeline.unet))

    def draw(seed, steps=steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            generator = torch.Generator().manual_seed(seed)
            return pipeline(generator=generator, num_inference_steps=steps, output_type="np").images[0]

    draw(0, steps=2)
    return draw


def drawn(arms, seed):
    found = {}
    for name in np.random.default_rng(seed).permutation(list(arms)):
        start = time.perf_counter()
        picture = arms[name](seed)
        found[str(name)] = {"seconds": time.perf_counter() - start, "picture": picture.tolist()}
    return found


def summary(name, seeds):
    """Print an arm's line. Return its speed-up, and the PSNR of all its pictures together."""
    logs = [math.log(seed["plain"]["seconds"] / seed[name]["seconds"]) for seed in seeds]
    mean, margin = statistics.fmean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    expected, actual = (np.array([seed[arm]["picture"] for seed in seeds]) for arm in ("plain", name))
    each, together = sorted(map(psnr, expected, actual)), psnr(expected, actual)
    print(
        f"{name:32} {math.exp(mean):5.2f}x ({math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f})"
        f"  {together:.1f} dB together, median {statistics.median(each):.1f}, worst {each[0]:.1f}, "
        f"{sum(score >= LIMIT_DB for score in each)} of {len(each)} at {LIMIT_DB} dB"
    )
    return math.exp(mean), together


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=900, help="of the search, in seconds")
    parser.add_argument("--seeds", type=int, default=16, help="at least 2")
    parser.add_argument("--set", action="append", default=[], help="for the tuning, such as tune.only=[...]")
    parser.add_argument("--recipe", type=Path, help="the folder of a recipe, in place of a tuning")
    parser.add_argument("--no-bf16", dest="bf16", action="store_false", help="where it is only emulated")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    folder, params = asked.recipe, {}
    if not folder:
        key = "-".join(["pictures", str(asked.budget), *map(safe_name, asked.set)])
        run = remembered(key, partial(tuned, asked.budget, asked.set))
        if not run["best"]:
            return f"No recipe: {run['conclusion']}"
        print(f"{run['best']['name']}: confirmed at {run['best']['speedup']:.2f}x in {run['wall_s']:.0f} s")
        folder, params = Path(run["recipe"]), run["best"]["params"]
    sys.path.insert(0, str(folder))
    rival = f"{'bf16, ' * asked.bf16}{FEWER_STEPS} steps"
    apart = {"bf16": sampler(bf16=True), f"{FEWER_STEPS} steps": sampler(FEWER_STEPS)} if asked.bf16 else {}
    arms = {
        "plain": sampler(),
        **apart,
        rival: sampler(FEWER_STEPS, bf16=asked.bf16),
        f"{rival} of DPM-Solver++": sampler(FEWER_STEPS, "DPMSolverMultistepScheduler", bf16=asked.bf16),
        "recipe": sampler(**params, recipe=importlib.import_module("fusebench_recipe")),
    }
    name = f"pictures-{safe_name(folder.absolute().parent.name)}"
    seeds = [
        remembered(f"{name}-{seed}", partial(drawn, arms, seed))
        for seed in range(FIRST_SEED, FIRST_SEED + asked.seeds)
    ]
    found = {arm: summary(arm, seeds) for arm in list(arms)[1:]}
    sheet = np.vstack([np.hstack([seed[arm]["picture"] for seed in seeds]) for arm in arms])
    pixels = (sheet * 255).round().astype(np.uint8).repeat(3, 0).repeat(3, 1)
    Image.fromarray(pixels).save(file := RESULTS / f"{name}.png")
    print(f"The pictures, a row for the plain pipeline and for each line above: {file}")
    speedup, quality_db = found["recipe"]
    return 0 if speedup >= max(TARGET, found[rival][0]) and quality_db >= LIMIT_DB else 1


if __name__ == "__main__":
    sys.exit(main())
