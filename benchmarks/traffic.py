"""Tunes MiniLM on batches of mixed length, then sends its recipe shapes that it never saw.

Each must be right, and after warm_up none may take over twice its steady time. This takes about 15 minutes,
and resumes.
"""

import argparse
import copy
import runpy
import sys
import time
import warnings
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModel
from trials import RESULTS, remembered

import fusebench

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TUNED = [(16, 14), (16, 17), (16, 20), (16, 23), (16, 27), (16, 32), (16, 41), (9, 19)]
SENT = [(1, 7), (1, 40), (2, 12), (4, 31), (8, 64), (16, 100), (32, 48), (32, 128), (64, 256)]
MOST_STALL, MOST_ERROR, STEADY_CALLS = 2, 0.03, 3


def batch(rows: int, length: int) -> dict[str, torch.Tensor]:
    lengths = torch.randint(max(1, length // 4), length + 1, (rows, 1)).index_fill(0, torch.tensor(0), length)
    mask = (torch.arange(length) < lengths).long()
    ids = torch.randint(1000, 20000, (rows, length)) * mask
    return {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": mask}


def embedded(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    hidden = model(**inputs).last_hidden_state
    seconds, mask = time.perf_counter() - start, inputs["attention_mask"].unsqueeze(-1)
    return (hidden * mask).sum(1) / mask.sum(1), seconds


def tuned_recipe(model: Any, budget_s: float, only: list[str] | None) -> str | None:
    settings = {"tune.budget_s": budget_s, "tune.only": only}
    inputs = [batch(*shape) for shape in TUNED]
    name = "-".join(["traffic", f"{budget_s:g}", *(only or ())])
    result = remembered(name, lambda: fusebench.tune_model(model, inputs, overrides=settings, out=RESULTS))
    print(result["best"]["reason"] if result["best"] else result["conclusion"])
    recipe: str | None = result["recipe"]
    return recipe


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", help="a recipe's folder for this model, in place of a new tuning")
    parser.add_argument("--budget", type=float, default=400, help="the search's seconds")
    parser.add_argument("--only", nargs="+", help="entries of the catalogue")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plain = AutoModel.from_pretrained(MODEL).eval()
    if not (folder := asked.recipe or tuned_recipe(plain, asked.budget, asked.only)):
        return 1
    recipe, start = runpy.run_path(str(Path(folder, "fusebench_recipe.py"))), time.perf_counter()
    model = recipe["apply"](copy.deepcopy(plain))
    recipe["warm_up"](model)
    print(f"warm_up: {time.perf_counter() - start:.1f} s")
    missed = False
    for shape in SENT:
        inputs = batch(*shape)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            actual, first_s = embedded(model, inputs)
            steady_s = median(embedded(model, inputs)[1] for _ in range(STEADY_CALLS))
        expected, plain_s = embedded(plain, inputs)
        error = float((actual - expected).norm() / expected.norm())
        missed |= not (error <= MOST_ERROR and first_s <= MOST_STALL * steady_s)
        print(
            f"{shape!s:10} error {error:.1e}  steady {1e3 * steady_s:8.1f} ms  "
            f"first {first_s / steady_s:.2f}x  plain {plain_s / steady_s:.2f}x",
            *(warning.message for warning in said[:1]),
        )
    return missed


if __name__ == "__main__":
    sys.exit(main())
