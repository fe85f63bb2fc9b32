import copy

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.workloads.base import Workload
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, exported, inference, sana, stepped


class Block(nn.Module):
    """Two streams, which come back in the other order, as in Flux."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, image, text, time):
        return text + self.mix(text), image + self.mix(image + text.mean(1, keepdim=True) + time)


class Denoiser(nn.Module):
    def __init__(self, between=lambda image: image):
        super().__init__()
        self.stages, self.between = nn.ModuleList(Block() for _ in range(3)), between

    def forward(self, guided, latents, prompt, sigma):
        for block in self.stages:
            prompt, latents = block(self.between(latents), text=prompt, time=sigma)
        return latents


@torch.no_grad()
def generate(model, seed=0, rising=False, tokens=6, steps=6):
    """Guidance by two calls a step."""
    generator = torch.Generator().manual_seed(seed)
    latents, *prompts = (torch.randn(1, size, 8, generator=generator) for size in (tokens, 2, 2))
    for sigma in torch.linspace(0, 0.05, steps).tolist()[:: 1 if rising else -1]:
        unguided, guided = (model(at, latents, one, sigma=sigma) for at, one in enumerate(prompts))
        latents = latents + 0.002 * (2 * guided - unguided)
    return latents


def generations(model, **options):
    def step():
        return generate(model, **options)

    return Workload(lambda: step, step, model)


@pytest.mark.parametrize("rising", [False, True])
def test_each_branch_has_its_own_cache_and_no_generation_sees_another_ones(rising):
    torch.manual_seed(0)
    model = Denoiser()
    fresh, expected = copy.deepcopy(model), generate(model, rising=rising)
    arm = arm_of(generations(model, rising=rising), {"step_cache": 1e9})
    plan = arm.optimizations[0].steps[0]["plan"]
    assert (plan["loop"]["timestep"], plan["loop"]["branches"], plan["carried"]) == (
        "sigma",
        2,
        ["text", "image"],
    )
    assert calls(arm) == [5 * 2 * 2]
    actual = stepped(arm)
    assert 0 < error_of(actual, expected) < 5e-3
    exported(arm, fresh)
    generate(fresh, seed=1, rising=rising, tokens=9), generate(fresh, seed=2, rising=rising)
    assert generate(fresh, rising=rising).equal(actual)
    assert arm.step().equal(expected)


def test_a_threshold_that_reuses_nothing_is_exact_and_not_applied():
    arm = arm_of(generations(Denoiser()), {"step_cache": 1e-9})
    assert stepped(arm).equal(arm.step())
    with pytest.raises(NotApplied, match="Raise its threshold"):
        arm.prove()


def test_code_between_the_blocks_and_a_single_call_are_refused():
    with pytest.raises(NotApplied, match="no list of blocks"):
        arm_of(generations(Denoiser(torch.tanh)), "step_cache")
    with pytest.raises(NotApplied, match="one step must be a whole generation"):
        arm_of(inference(Denoiser(), 0, torch.ones(1, 6, 8), torch.ones(1, 2, 8), 0.5), "step_cache")


def test_extrapolation_follows_blocks_whose_work_drifts():
    torch.manual_seed(0)
    model = Denoiser()
    errors = []
    for extrapolate in (False, True):
        arm = arm_of(
            generations(model, steps=20), {"step_cache": {"threshold": 0.01, "extrapolate": extrapolate}}
        )
        assert all(calls(arm))
        errors.append(error_of(stepped(arm), arm.step()))
    assert 0 < errors[1] < errors[0] / 2


def test_sana_video_skips_blocks_and_starts_each_sample_anew(tmp_path):
    workload = sana(tmp_path, depth=2, steps=6)
    expected = workload.final()
    arm = arm_of(workload, {"step_cache": 0.3})
    assert calls(arm) == [1]
    with arm.active():
        first, second = workload.final(), workload.final()
    assert first.equal(second) and 0 < error_of(first, expected) < 0.2
