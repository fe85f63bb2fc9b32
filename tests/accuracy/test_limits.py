"""The limit follows the rounding: tighter in a lower precision, and looser only where errors compound."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

from fusebench.worker.references import load_function
from fusebench.worker.workloads.base import Inputs, Workload
from tests.accuracy.judging import judge_workloads


def workload(step, further=()):
    inputs = Inputs([None, *further])

    def call():
        return step(inputs.now) if inputs.chosen else step()

    return Workload(new_stepper=lambda: call, probe=call, inputs=inputs)


def under_autocast(step):
    return torch.autocast("cpu", torch.bfloat16)(step)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        *((change, "passed") for change in ("none", "ok_sdpa", "ok_rms")),
        *((change, "failed") for change in ("bias", "scale", "rope_theta")),
    ],
)
def test_bf16_weights_are_allowed_twice_their_own_drift(cases, tmp_path, monkeypatch, change, status):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(cases / "gate/bf16-mistakes")
    build = load_function(f"{cases}/gate/bf16-mistakes/model.py:build")
    sides = (lambda: workload(build("cpu")[0])), (lambda: workload(build("cpu", change, "bf16")[0]))
    found = judge_workloads(tmp_path, *sides, "bfloat16", 1, low_weights=True)
    assert (found.status, found.tolerance) == (status, pytest.approx(0.02, rel=0.2)), found.reason
    assert f"{found.relative_l2:.3g}" in found.reason and f"{found.tolerance:.3g}" in found.reason


def ill_conditioned(how, lowered=False):
    """On large inputs, rounding the product moves its sine by far more than 5%."""
    torch.manual_seed(0)
    weight, x = torch.randn(64, 64) / 8, torch.randn(32, 64)
    requests = itertools.cycle([x, x / 2, 40 * x] if how == "stream" else [x])

    def step(given=None):
        return torch.sin((next(requests) if given is None else given) @ weight)

    return workload(under_autocast(step) if lowered else step, [40 * x] * (how == "further"))


@pytest.mark.parametrize(("how", "call"), [("further", "further input 1"), ("stream", "call 3")])
def test_no_drift_excuses_more_than_the_usual_limit_in_one_pass(tmp_path, how, call):
    sides = partial(ill_conditioned, how), partial(ill_conditioned, how, lowered=True)
    found = judge_workloads(tmp_path, *sides, "bfloat16", 4)
    assert (found.status, found.call, found.tolerance) == ("failed", call, 0.05), found.reason


def reordered(flip):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 64), torch.randn(32, 64)

    def step(given=x):
        return torch.sin(given.flip(1) @ weight.flip(0) if flip else given @ weight)

    return workload(step, [1e3 * x[:4]])


def test_an_input_that_cannot_be_judged_is_no_match(tmp_path):
    found = judge_workloads(tmp_path, partial(reordered, False), partial(reordered, True), "float32")
    assert (found.status, "further input 1 is too sensitive" in found.reason) == ("not_checked", True)


def sampler_in_one_call(lowered=False):
    torch.manual_seed(0)
    model, noise = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)), torch.randn(64, 32)

    @torch.no_grad()
    def step():
        x = noise
        for _ in range(14):
            x = 0.5 * x + 7 * model(x).float()
        return x

    return workload(under_autocast(step) if lowered else step)


def test_the_limit_rises_for_a_sampler_within_one_call(tmp_path):
    found = judge_workloads(tmp_path, sampler_in_one_call, partial(sampler_in_one_call, True), "bfloat16", 1)
    assert (found.status, found.relative_l2 > 0.05) == ("passed", True), found.reason


def noisy(scale, draws):
    return workload(lambda: scale * torch.ones(4) + 0.01 * torch.rand(draws)[-4:])


@pytest.mark.parametrize(("scale", "status"), [(1, "not_checked"), (1000, "failed")])
def test_other_random_numbers_explain_no_more_than_the_references_own_spread(tmp_path, scale, status):
    sides = partial(noisy, 1, 4), partial(noisy, scale, 5)
    assert judge_workloads(tmp_path, *sides, "float32", 8).status == status


def by_sign(by_hand):
    """Like Adam's first step, it moves each weight by the sign of its gradient."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(256, 64)
    optimizer, target = torch.optim.Rprop(model.parameters(), lr=0.01), torch.randn(256, 64)

    def step():
        ((under_autocast(model) if by_hand else model)(x) - target).square().mean().backward()
        if by_hand:
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad.sign()
        else:
            optimizer.step()
        model.zero_grad()

    return Workload(new_stepper=lambda: step, probe=step, module=model, may_train=True)


def test_an_update_may_drift_where_its_gradients_cannot_be_seen(tmp_path):
    found = judge_workloads(tmp_path, partial(by_sign, False), partial(by_sign, True), "bfloat16", 1)
    assert (found.status, found.identical) == ("passed", False), found.reason


def with_batch_norm(momentum):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8, momentum=momentum)),
        torch.randn(16, 8),
    )

    def step():
        loss = (model(x) - x).square().mean()
        loss.backward()
        return loss.detach()

    return Workload(new_stepper=lambda: step, probe=step, module=model, may_train=True)


def test_a_norms_running_statistics_are_compared(tmp_path):
    found = judge_workloads(tmp_path, partial(with_batch_norm, 0.1), partial(with_batch_norm, 0.2), "float32")
    assert (found.status, "1.running_" in found.output) == ("failed", True), found.reason


def with_scaled_loss(scale=None):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(256, 64)

    def step():
        ((scale or 1) * ((under_autocast(model) if scale else model)(x) - x).square().mean()).backward()

    return Workload(new_stepper=lambda: step, probe=step, module=model, may_train=True)


@pytest.mark.parametrize(("scale", "output"), [(1.0, None), (1.02, "the gradient of the whole model")])
def test_all_gradients_together_follow_their_drift(tmp_path, scale, output):
    found = judge_workloads(tmp_path, with_scaled_loss, partial(with_scaled_loss, scale), "bfloat16", 1)
    assert (found.status, found.output) == ("failed" if output else "passed", output), found.reason
