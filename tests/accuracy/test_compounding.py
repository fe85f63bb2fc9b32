"""Samplers, training and random draws, where a difference need not be a fault."""

from functools import partial

import pytest
import torch
from torch import nn

from fusebench.worker.workloads.base import Workload
from tests.accuracy.judging import judge_workloads

BF16 = [{"name": "autocast", "dtype": "bf16"}]


def workload(step, module):
    return Workload(new_stepper=lambda: step, probe=step, module=module, may_train=True)


def sampler(skip_from=None):
    torch.manual_seed(0)
    model, state = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)), [torch.randn(16, 32), 0]

    @torch.no_grad()
    def step():
        state[1] += 1
        if state[1] != skip_from:
            state[0] = 0.5 * state[0] + 7 * model(state[0]).float()
        return state[0]

    return workload(step, model)


def test_rounding_that_compounds_in_a_sampler_passes_and_a_skipped_step_does_not(tmp_path):
    found = judge_workloads(tmp_path / "sound", sampler, sampler, "bfloat16", 24, BF16)
    assert found.status == "passed", found.reason
    found = judge_workloads(tmp_path / "skips", sampler, partial(sampler, 4), "bfloat16", 24, BF16)
    assert (found.status, found.call) == ("failed", "call 4")


def trainer(how="", handed=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 4))
    x, y = torch.randn(64, 16), torch.randn(64, 4)
    kept = [one for name, one in model.named_parameters() if how != "no bias" or name != "1.bias"]
    optimizer = torch.optim.AdamW(kept, 1e-2, weight_decay=0.01 * (how != "no decay"), fused=how == "fused")
    if how == "wrapped":
        model[0] = nn.Sequential(model[0])

    def step():
        if how != "never cleared":
            optimizer.zero_grad()
        for part in torch.arange(64).chunk(4 if how == "accumulated" else 1):
            ((model(x[part]) - y[part]).square().sum() / 64).backward()
        optimizer.step()
        if how == "cleared last":
            optimizer.zero_grad()

    return workload(step, model if handed else None)


@pytest.mark.parametrize("how", ["fused", "accumulated", "wrapped", "cleared last"])
def test_sound_changes_to_training_pass_though_the_step_returns_nothing(tmp_path, how):
    found = judge_workloads(tmp_path, trainer, partial(trainer, how), "float32", 8)
    assert (found.status, found.not_compared) == ("passed", []), found.reason


@pytest.mark.parametrize(
    ("how", "optimizations", "output"),
    [
        ("no bias", BF16, "the update of 1.bias"),
        ("no decay", [], "the update of"),
        ("never cleared", BF16, "the gradient of"),
    ],
)
def test_mistakes_in_training_are_named(tmp_path, how, optimizations, output):
    precision = "bfloat16" if optimizations else "float32"
    found = judge_workloads(tmp_path, trainer, partial(trainer, how), precision, 4, optimizations)
    assert (found.status, output in found.output) == ("failed", True), found.reason


def with_dropout(draw="torch", scale=1.0):
    torch.manual_seed(0)
    model, x = nn.Linear(32, 32), torch.randn(8, 32)

    def step():
        if draw == "a seed":
            # As a compiled kernel does: one number from the global generator, and the rest from that.
            own = torch.Generator().manual_seed(int(torch.randint(1 << 30, ())))
            return model(x) * (torch.rand(8, 32, generator=own) > 0.5) * 2
        return scale * nn.functional.dropout(model(x), 0.5, training=draw == "torch")

    return workload(step, model)


def test_other_random_draws_are_said_and_are_not_wrong(tmp_path):
    found = judge_workloads(tmp_path, with_dropout, partial(with_dropout, "a seed"), "float32")
    assert (found.status, "random numbers" in found.reason) == ("not_checked", True)


@pytest.mark.parametrize(("reference", "actual"), [(("torch",), ("torch", 1.01)), (("none",), ("torch",))])
def test_random_draws_excuse_no_other_fault(tmp_path, reference, actual):
    sides = partial(with_dropout, *reference), partial(with_dropout, *actual)
    assert judge_workloads(tmp_path, *sides, "float32").status == "failed"
