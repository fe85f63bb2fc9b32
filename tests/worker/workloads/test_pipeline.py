import math

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from PIL import Image

from fusebench.accuracy.outputs import read_outputs
from fusebench.config.gate import Criteria
from fusebench.config.kind import kind_of
from fusebench.config.presets import presets_folder
from fusebench.kinds.pipeline.scores import psnr, scores, ssim
from fusebench.worker import outputs
from fusebench.worker.backends import create_backend
from fusebench.worker.errors import BadInput
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.precision import products_by_dtype
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request
from tests.worker.workloads.tiny_models import built


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(16, block_out_channels=[32], layers_per_block=1, **blocks)
    DDIMPipeline(unet, DDIMScheduler()).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


def small(tmp_path, **params):
    torch.manual_seed(0)
    params = kind_of("pipeline").complete({"steps": 2, "height": 16, "width": 16} | params)
    factory = f"{presets_folder() / 'small_pipeline.py'}:build"
    return build_workload("pipeline", Request("cpu", params, {"factory": factory}, None, tmp_path))


def test_each_component_gets_its_own_time(tmp_path, monkeypatch):
    workload, now = small(tmp_path, component="vae.decoder"), [0.0]
    monkeypatch.setattr("fusebench.worker.phases.time.perf_counter", lambda: now[0])
    workload.module.conv_in.register_forward_hook(lambda *_: now.__setitem__(0, now[0] + 3))
    workload.probe()
    assert workload.metrics() == {"other_s": 0, "text_encoder_s": 0, "unet_s": 0, "vae_s": 3}


def test_a_lower_precision_starts_from_the_same_noise(tmp_path):
    (ours,), (theirs,) = (small(tmp_path, dtype=dtype).probe()["images"] for dtype in ("fp32", "bf16"))
    assert 30 < psnr(ours, theirs) < 80


def test_a_pipeline_from_a_folder_repeats_its_rows_in_a_larger_batch_and_saves_them(folder, tmp_path):
    workload = built("pipeline", folder, tmp_path, steps=3, batch=2)
    ours, theirs = workload.probe(), built("pipeline", folder, tmp_path, steps=3, batch=4, rows=2).probe()
    np.testing.assert_allclose(ours["images"], theirs["images"], atol=1e-3)
    assert workload.metrics()["denoising_step_s"] == workload.metrics()["unet_s"] / 3
    assert workload.save_media(ours, tmp_path) == ["image-1.png", "image-2.png"]
    np.testing.assert_allclose(
        np.array(Image.open(tmp_path / "image-2.png")) / 255, ours["images"][1], atol=0.002
    )
    frames = workload.save_media({"frames": np.zeros((1, 10, 4, 4, 3))}, tmp_path)
    assert frames == ["frame-1.png", "frame-4.png", "frame-7.png", "frame-10.png"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"height": 8}, "DDIMPipeline takes no height"),
        ({"scheduler": "Fast"}, "takes .*DPMSolverMultistepScheduler.*, not Fast"),
        ({"component": "vae"}, "name one of unet"),
        ({"arguments": {"num_inference_steps": 50}}, "set workload.params.steps"),
        ({"arguments": {"num_images_per_prompt": 4}}, "set workload.params.batch"),
    ],
)
def test_what_the_pipeline_lacks_is_refused(folder, tmp_path, params, cause):
    with pytest.raises(BadInput, match=cause):
        built("pipeline", folder, tmp_path, **params)


def test_the_scheduler_is_replaced_and_calibration_draws_noise_that_no_check_uses(tmp_path):
    workload = small(tmp_path, steps=3, further_seeds=3, scheduler="DPMSolverMultistepScheduler")
    assert psnr(workload.probe()["images"], small(tmp_path, steps=3).probe()["images"]) < 60
    noises = []
    workload.module.conv_in.register_forward_pre_hook(lambda _, args: noises.append(float(args[0].sum())))
    workload.calibration()
    for number in range(4):
        with workload.inputs.using(number):
            workload.probe()
    assert len(set(noises[::3])) == 2 + 4


@pytest.mark.parametrize("entry", ["skip_steps", "deep_cache"])
def test_stable_diffusion_with_guidance_reuses_steps(tmp_path, entry):
    arm = LoadedSide(small(tmp_path, steps=8), create_backend("cpu"), [{"name": entry}])
    assert arm.prove()[0]["calls_per_step"] >= 2
    with arm.active():
        actual = arm.step()["images"]
    assert 15 < psnr(arm.step()["images"], actual) < math.inf


def test_psnr_and_ssim_have_the_values_of_scikit_image():
    rng = np.random.default_rng(0)
    ours = rng.random((24, 32, 3))
    theirs = (ours + rng.normal(0, 0.1, ours.shape)).clip(0, 1)
    assert (psnr(ours, theirs), ssim(ours, theirs)) == pytest.approx((20.5234599, 0.9451578), abs=1e-6)
    assert (psnr(ours, ours), ssim(ours, ours)) == (math.inf, pytest.approx(1))


def test_the_worst_frame_is_named_and_judged(tmp_path):
    ours = np.random.default_rng(0).random((1, 5, 16, 16, 3))
    theirs = ours + 0.1 * (np.arange(5) == 3)[:, None, None, None]
    for name, frames in (("ours", ours), ("theirs", theirs)):
        outputs.save({"frames": frames}, tmp_path / name)
    pair = ("call 1", read_outputs(tmp_path / "ours"), read_outputs(tmp_path / "theirs"))
    noise, likeness = scores([pair], Criteria(min_psnr_db=25), "float32", list)
    assert (noise.value, noise.margin) == pytest.approx((20, -5))
    assert noise.where == likeness.where == "in frame 4 of video 1 of call 1"


def test_a_negative_prompt_is_one_text_for_any_batch(tmp_path):
    plain, avoiding = (
        small(tmp_path, batch=2, arguments=one).probe() for one in ({}, {"negative_prompt": "blurry"})
    )
    assert psnr(plain["images"], avoiding["images"]) < 80


def test_autocast_lowers_the_chosen_component_alone(tmp_path):
    arm = LoadedSide(small(tmp_path, component="vae.decoder"), create_backend("cpu"), [{"name": "autocast"}])
    with arm.active():
        found = products_by_dtype(arm.step)
    assert found["float32"] > found["bfloat16"] == arm.prove()[0]["calls_per_step"]
