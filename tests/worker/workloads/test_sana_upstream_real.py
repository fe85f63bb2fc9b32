"""The driver against NVlabs/Sana itself. Set FUSEBENCH_SANA_REPO to a clone to run these."""

import json
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusebench.config.kind import kind_of
from fusebench.config.loading import load_config
from fusebench.config.source import Source
from fusebench.kinds.sana_video_upstream.imports import import_upstream
from fusebench.kinds.sana_video_upstream.model import empty_model, read_config
from fusebench.kinds.sana_video_upstream.prompts import word_prompts
from fusebench.sources.workspace import prepare_workspace
from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.workloads import Request, build_workload
from tests.sources.repositories import SANA_REPO, needs_sana, sana_ref, tiny_gemma
from tests.worker.optimizations.inline_models import check_five_changes

pytestmark = [needs_sana, pytest.mark.filterwarnings("ignore::SyntaxWarning")]

KIND = "sana-video-upstream"
CONFIG = "configs/sana_video_config/Sana_2000M_480px_AdamW_fsdp.yaml"
PROMPTS = "asset/samples/video_prompts_samples.txt"


def preset(name, **changes):
    return kind_of(KIND).complete(load_config(name).workload.params | changes)


def build(tree, scratch, params):
    return build_workload(KIND, Request("cpu", params, {}, tree, scratch))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    source = Source(url=SANA_REPO, ref=sana_ref())
    return prepare_workspace(source, tmp_path_factory.mktemp("sana") / "tree").root


@pytest.fixture(scope="module")
def reference(tree, tmp_path_factory):
    """A folder with tiny weights, and what upstream's own script made of them."""
    folder = tmp_path_factory.mktemp("reference")
    files = (CONFIG, PROMPTS, "inference_video_scripts/inference_sana_video.py")
    words = " ".join((tree / file).read_text() for file in files).split()
    tiny_gemma(folder / "Efficient-Large-Model" / "gemma-2-2b-it", [*words, "30."])
    flags = {
        "config": tree / CONFIG,
        "txt_file": tree / PROMPTS,
        "model_path": "checkpoint.pth",
        "vae.vae_pretrained": "vae.pth",
        "model.model": "Tiny",
        "model.fp32_attention": False,
        "text_encoder.caption_channels": 32,
        "custom_height_width": "[32,48]",
        "num_frames": 5,
        "work_dir": "out",
        "sample_nums": 2,
        "step": 4,
        "cfg_scale": 6,
        "motion_score": 30,
        "flow_shift": 8,
    }
    arguments = [part for flag, value in flags.items() for part in (f"--{flag}", str(value))]
    script = Path(__file__).with_name("upstream_reference.py")
    done = subprocess.run(
        [sys.executable, script, tree, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def full_preset_on(reference, **changes):
    tiny = {"depth": 2, "heads": 2, "text_dim": 32, "height": 32, "width": 48, "frames": 5, "steps": 4}
    weights = {
        "checkpoint": str(reference / "checkpoint.pth"),
        "vae": str(reference / "vae.pth"),
        "text_encoder": str(reference / "Efficient-Large-Model" / "gemma-2-2b-it"),
    }
    return preset(KIND, samples=2, **tiny, **weights, **changes)


def test_the_full_preset_builds_the_released_model(tree):
    upstream, params = import_upstream(tree), preset(KIND)
    model = empty_model(upstream, read_config(upstream, params), params)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_056_862_144
    assert sum(type(module).__name__ == "RMSNorm" for module in model.modules()) == 81


def test_the_released_size_is_the_default(tree, tmp_path):
    params = preset(KIND, checkpoint=None, text_encoder=None, depth=1, heads=1)
    assert (
        "in bfloat16: 1 x 20 sampling steps, on a latent of 16x21x60x104"
        in build(tree, tmp_path, params).notes[0]
    )


def test_prompts_are_worded_as_by_upstreams_script(tree, reference):
    upstream, params = import_upstream(tree), full_preset_on(reference)
    prompts = word_prompts(upstream, read_config(upstream, params), params)
    texts = [prompts.negative, *(prompts.instruction + text for text in prompts.texts)]
    assert texts == json.loads((reference / "texts.json").read_text())
    assert len(texts) == 3


def test_latents_and_videos_equal_those_of_upstreams_script(tree, reference, tmp_path):
    workload = build(tree, tmp_path, full_preset_on(reference, npu_fixes=False, save_video=True))
    expected = torch.load(reference / "latents.pt")
    latents = workload.final()
    assert torch.equal(latents, expected)

    step = workload.new_stepper()
    stepped = [step() for _ in range(12)]
    assert torch.equal(torch.cat(stepped[3::4]), expected[[0, 1, 0]])

    videos = zip(workload.save_media(latents, tmp_path), sorted(reference.rglob("*.mp4")), strict=True)
    for name, theirs in videos:
        frames = imageio.imread(tmp_path / name)
        assert frames.shape == (5, 32, 48, 3)
        assert np.array_equal(frames, imageio.imread(theirs))


def test_the_npu_fixes_change_only_the_rounding_and_allow_any_attention_layout(tree, tmp_path):
    plain = build(tree, tmp_path, preset("sana-video-upstream-small", npu_fixes=False))
    fixed = build(tree, tmp_path, preset("sana-video-upstream-small"))
    assert fixed.module.rope.freqs.dtype == torch.complex64
    expected = plain.probe()
    with sdpa_kernel(SDPBackend.MATH):
        assert (fixed.probe() - expected).norm() / expected.norm() < 1e-5
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            plain.probe()


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
@pytest.mark.parametrize(
    ("name", "places"),
    [("conv1x1_as_matmul", 4), ("turned_temporal_conv", 2), ("fused_conv_gate", 2), ("fused_rms_norm", 9)],
)
def test_the_layers_of_both_blocks_are_found(tree, tmp_path, name, places, dtype, tolerance):
    workload = build(tree, tmp_path, preset("sana-video-upstream-small", dtype=dtype))
    expected = workload.probe()
    arm = LoadedSide(workload, create_backend("cpu"), [{"name": name}])
    assert arm.prove()[0]["calls_per_step"] == places
    with arm.active():
        assert (workload.probe() - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
def test_the_five_changes_of_ascends_recipe_apply_together(tree, tmp_path, dtype, tolerance):
    workload = build(tree, tmp_path, preset("sana-video-upstream-small", dtype=dtype))
    check_five_changes(workload, "cpu", tolerance)
