"""The entries that reuse the work of earlier denoising steps, on the hollow card."""

import pytest

from tests.worker.optimizations.on_card import DEVICE, card, kernels  # noqa: F401
from tests.worker.optimizations.samplers import draw, drawing, unet
from tests.worker.optimizations.whole_model import arm_of, error_of, stepped


@pytest.mark.parametrize(("entry", "most"), [({"skip_steps": 0.5}, 0.5), ({"deep_cache": 2}, 0.7)], ids=str)
def test_fewer_convolutions_are_launched_and_the_host_reads_two_numbers_a_step(entry, most):
    arm = arm_of(drawing(unet(DEVICE), steps=4), entry, device=DEVICE)
    before, after = kernels(arm, reads=2 * 4)
    assert 0 < after["Convolution"] <= most * before["Convolution"]
    assert error_of(stepped(arm).cpu(), draw(unet(), steps=4)) < 0.2
