"""A model with per-layer optimisations, in the test's own process."""

import pytest
import torch

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.workloads.base import Workload
from fusebench.worker.workloads.weights import draw_parameters


def arm_for(model, inputs, *optimizations, device="cpu", gradients=False):
    def step():
        with torch.set_grad_enabled(gradients):
            return model(*inputs)

    options = [one if isinstance(one, dict) else {"name": one} for one in optimizations]
    return LoadedSide(Workload(lambda: step, step, model), create_backend(device), options)


def drawn(model):
    draw_parameters(model, 0)
    torch.manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.uniform_(0.5, 2)
    return model.eval()


def checked(model, inputs, *optimizations, tolerance=1e-5, **settings):
    """The arm, once its output is known to be the unchanged model's."""
    expected = arm_for(model, inputs, **settings).step()
    arm = arm_for(model, inputs, *optimizations, **settings)
    with arm.active():
        actual = arm.step()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()
    return arm


def calls(arm):
    return [proof["calls_per_step"] for proof in arm.prove()]


def refusal(model, inputs, *optimizations, **settings):
    with pytest.raises(NotApplied) as raised:
        arm_for(model, inputs, *optimizations, **settings)
    return str(raised.value)


def operators(arm):
    with arm.active(), torch.profiler.profile() as profile:
        arm.step()
    return [event.name.removeprefix("aten::") for event in profile.events()]
