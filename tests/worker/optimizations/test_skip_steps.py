"""The entries that reuse the work of earlier denoising steps, on a UNet and on Sana-Video."""

import pytest
import torch
from diffusers import PNDMScheduler

from fusebench.worker.errors import NotApplied
from tests.worker.optimizations.samplers import draw, drawing, unet
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, exported, sana, stepped


def counting(layer):
    seen = []
    layer.register_forward_hook(lambda *_: seen.append(1))
    return seen


@pytest.fixture(scope="module")
def skipping():
    return arm_of(drawing(unet()), {"skip_steps": 0.7})


@pytest.fixture(scope="module")
def caching():
    return arm_of(drawing(unet()), {"deep_cache": 4})


def test_the_model_runs_in_the_planned_steps_alone_and_beats_as_many_plain_steps(skipping):
    plain, model = unet(), unet()
    seen = counting(model.conv_in)
    actual, expected = draw(exported(skipping, model), seed=5), draw(plain, seed=5)
    assert len(seen) == 6 and calls(skipping) == [14]
    assert 0 < error_of(actual, expected) < error_of(draw(plain, seed=5, steps=6), expected) / 3


@pytest.mark.parametrize("other", [{"steps": 12}, {"part": slice(5, None)}, {"eta": 1.0}], ids=str)
def test_other_timesteps_or_another_sampler_run_every_step_and_say_so(skipping, other):
    model = exported(skipping, unet())
    with pytest.warns(UserWarning, match="runs all its remaining steps"):
        assert draw(model, **other).equal(draw(unet(), **other))


@pytest.mark.filterwarnings("ignore:This generation runs")
@pytest.mark.parametrize("entry", ["skipping", "caching"])
def test_nothing_of_a_cancelled_generation_reaches_one_that_starts_at_its_next_timestep(entry, request):
    arm = request.getfixturevalue(entry)
    fresh, model = exported(arm, unet()), exported(arm, unet())
    for stop in (1, 2, 3, 7):
        draw(model, part=slice(stop)), draw(fresh, part=slice(19, None))
        later = {"seed": 1, "part": slice(stop, stop + 6)}
        assert draw(model, **later).equal(draw(fresh, **later))
    assert draw(model).equal(stepped(arm))


def test_a_solver_that_repeats_a_timestep_is_followed_from_there():
    def solver(**settings):
        return PNDMScheduler(skip_prk_steps=True, **settings)

    arm = arm_of(drawing(unet(), scheduler=solver), {"skip_steps": 0.5})
    assert calls(arm)[0] >= 9 and error_of(stepped(arm), arm.step()) < 0.02


def test_a_share_that_skips_nothing_is_refused():
    with pytest.raises(NotApplied, match="Raise skip"):
        arm_of(drawing(unet(), steps=3), {"skip_steps": 0.1})


def test_it_goes_round_a_change_of_precision():
    arm = arm_of(drawing(unet()), {"skip_steps": 0.7}, "half_weights")
    assert calls(arm)[1] == 14 and error_of(stepped(arm), arm.step()) < 0.03


def test_a_unets_deep_layers_run_once_in_an_interval_and_its_outer_ones_always(caching):
    model = unet()
    layers = model.down_blocks[0].resnets[0], model.mid_block.resnets[0], model.up_blocks[1].resnets[1]
    seen = list(map(counting, layers))
    actual = draw(exported(caching, model))
    assert list(map(len, seen)) == [20, 5, 20] and calls(caching) == [15]
    assert 0 < error_of(actual, draw(unet())) < 0.1


def test_a_unet_whose_deep_layers_reach_the_output_in_another_way_is_refused(tmp_path):
    model, deep = unet(), []
    model.mid_block.register_forward_hook(lambda layer, args, output: deep.append(output))
    model.conv_out.register_forward_hook(lambda layer, args, output: output + deep[-1].mean())
    with pytest.raises(NotApplied, match="through one layer alone"):
        arm_of(drawing(model), "deep_cache")
    with pytest.raises(NotApplied, match="no UNet"):
        arm_of(sana(tmp_path), "deep_cache")


def test_sana_video_is_calibrated_on_another_sample_and_starts_each_one_anew(tmp_path):
    workload = sana(tmp_path, steps=12)
    expected = workload.final()
    arm = arm_of(workload, {"skip_steps": 0.4})
    assert calls(arm) == [1]
    with arm.active():
        first, second = workload.final(), workload.final()
    assert torch.equal(first, second) and 0 < error_of(first, expected) < 0.5
