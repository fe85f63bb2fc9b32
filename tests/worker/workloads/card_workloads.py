"""Each kind of workload with its preset's variant, on the real torch_npu."""

import runpy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from diffusers.models import normalization
from torch.utils._pytree import tree_leaves

from fusebench.config.kind import kind_of
from fusebench.measure.side import Side
from fusebench.worker.session import Session
from tests import hollow
from tests.hollow import launched, off_the_fast_path
from tests.sources.repositories import mini_sana, tiny_gemma
from tests.worker.workloads import tiny_models

DEVICE = "npu:1"
SANA = {"depth": 1, "head_dim": 16, "frames": 2, "height": 4, "width": 4, "steps": 3}
UPSTREAM = {"checkpoint": None, "text_encoder": None, "depth": 1, "heads": 2, "frames": 9, "steps": 3}
UPSTREAM |= {"height": 32, "width": 32, "text_tokens": 8, "text_dim": 16, "dtype": "fp32"}
PIPELINE = {"steps": 2, "height": 64, "width": 64}
PIPELINE_FACTORY = f"{__file__}:pipeline_on_the_host"


class Case(NamedTuple):
    kind: str
    params: dict
    optimization: str
    appears: str
    """A kernel that only the variant launches."""
    goes: str
    """A kernel that it launches less often."""
    reads: bool = False
    """The library's own loop reads values back, as transformers does to see whether to stop."""


NORM = ("fused_rms_norm", "aclnnRmsNorm", "aclnnPowTensorScalar")
CASES = [
    Case("sana-video", SANA | {"decomposed_norm": True}, *NORM),
    Case("sana-video-upstream", UPSTREAM, *NORM),
    Case("hub", {"tokens": 8}, *NORM, reads=True),
    Case("generate", {"prompts": ["Once upon", "No"], "new_tokens": 3}, *NORM, reads=True),
    Case(
        "train",
        {"batch": 2, "tokens": 8, "dropout": False},
        "fused_optimizer",
        "aclnnApplyAdamWV2",
        "aclnnForeachSqrt",
        reads=True,
    ),
    Case("pipeline", PIPELINE, "fused_group_norm_silu", "aclnnGroupNormSilu", "aclnnGroupNorm", reads=True),
]


def pipeline_on_the_host(device):
    """Builds the preset's pipeline where one from a folder starts."""
    return runpy.run_path(hollow.ROOT / "configs/small_pipeline.py")["build"]("cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.saved(tmp_path_factory.mktemp("models"), "llama")


@pytest.fixture(autouse=True)
def diffusers_as_it_is(monkeypatch):
    """A worker changes these for good."""
    monkeypatch.setattr(normalization, "is_torch_npu_available", normalization.is_torch_npu_available)
    monkeypatch.setattr("diffusers.utils.import_utils._torch_npu_available", True)


@pytest.fixture
def side_of(llama, tmp_path):
    def make(kind, params):
        settings = {"factory": PIPELINE_FACTORY} if kind == "pipeline" else {"model": str(llama)}
        workspace = mini_sana(tmp_path / "sana") if kind == "sana-video-upstream" else None
        return Side(
            "side", kind, tmp_path, DEVICE, kind_of(kind).complete(params), settings, workspace=workspace
        )

    return make


def stepped(side):
    """Loads a side. Returns its session, its first output, and what a later step logs."""
    session = Session()
    # Finding the optimiser takes steps. A fresh worker reads the stored plan, and starts at the first.
    if session.load("side", side.spec)["has_stepped"] and side.kind == "train":
        return stepped(side)
    folder = side.scratch / f"{side.device}-{len(side.optimizations)}"
    session.save_output("side", str(folder))
    session.time("side")
    arm = session._sides["side"]
    with arm.active(), launched() as names:
        arm.step()
    return session, np.load(folder / "0.npy"), names


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_the_variant_alone_launches_its_kernel_and_both_sides_give_the_cpus_output(side_of, case):
    baseline = side_of(case.kind, case.params)
    session, expected, plain = stepped(baseline)
    _, actual, fused = stepped(replace(baseline, optimizations=[{"name": case.optimization}]))
    assert case.appears in fused and case.appears not in plain, set(fused) ^ set(plain)
    assert fused.count(case.goes) < plain.count(case.goes), set(fused) ^ set(plain)
    assert set(off_the_fast_path(plain + fused)) <= ({"read"} if case.reads else set())
    assert fused.count("read") <= plain.count("read")
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    assert all(seconds > 0 for turn in session.readings("side", 1) for seconds in turn.values())
    # Upstream draws its noise on the device, so a CPU starts from other latents.
    if case.kind != "sana-video-upstream":
        on_cpu = stepped(replace(baseline, device="cpu"))[1]
        # On an NPU diffusers takes GELU in its tanh form.
        np.testing.assert_allclose(
            expected, on_cpu, rtol=1e-3, atol=5e-3 if case.kind == "pipeline" else 1e-4
        )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_every_further_input_is_put_on_the_card(side_of, case):
    session = Session()
    session.load("side", side_of(case.kind, case.params).spec)
    workload = session._sides["side"].workload
    for number in range(len(workload.inputs.choices)):
        with workload.inputs.using(number), launched() as names:
            workload.probe()
            given = [leaf for leaf in tree_leaves(workload.inputs.now) if torch.is_tensor(leaf)]
        assert {str(tensor.device) for tensor in given} <= {DEVICE}
        assert any(name.startswith("aclnn") for name in names)
    assert {str(parameter.device) for parameter in workload.module.parameters()} == {DEVICE}


@pytest.mark.parametrize(
    ("kind", "params", "kernel"),
    [("sana-video", SANA, "aclnnRmsNorm"), ("pipeline", PIPELINE, "aclnnGeGluV3")],
)
def test_the_baseline_keeps_the_fusions_that_diffusers_makes_by_itself(side_of, kind, params, kernel):
    assert kernel in stepped(side_of(kind, params))[2]


def test_upstream_sana_encodes_its_prompts_and_decodes_its_video_on_the_card(side_of, tmp_path):
    shapes = {"encoder.conv1.weight": (2, 3, 1, 1, 1), "encoder.conv1.bias": 2}
    shapes |= {"decoder.weight": (3, 4, 1, 1, 1), "decoder.bias": 3}
    torch.save({name: torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "vae.pth")
    files = {"vae": str(tmp_path / "vae.pth"), "text_encoder": str(tiny_gemma(tmp_path / "gemma", ["a"]))}
    session = Session()
    with launched() as loading:
        session.load(
            "side",
            side_of("sana-video-upstream", UPSTREAM | files | {"text_dim": 32, "save_video": True}).spec,
        )
    workload = session._sides["side"].workload
    latents = workload.final().cpu().numpy()
    with launched() as decoding:
        assert workload.save_media(latents, tmp_path / "media") == ["sample-000.mp4"]
    assert "aclnnEmbedding" in loading and "aclnnConvolution" in decoding


def test_a_pipeline_may_return_tensors(side_of):
    _, latents, _ = stepped(side_of("pipeline", PIPELINE | {"arguments": {"output_type": "latent"}}))
    assert latents.shape[:2] == (1, 4)


def diffusers_layers(device):
    from diffusers.models.activations import GEGLU
    from diffusers.models.normalization import RMSNorm

    model = torch.nn.Sequential(GEGLU(4, 4), RMSNorm(4, 1e-6))
    model(torch.ones(2, 4))
    return lambda: model(torch.ones(2, 4))


def test_diffusers_runs_on_the_cpu_of_an_ascend_host_even_inside_the_factory(tmp_path):
    Session().load(
        "side", Side("side", "python", tmp_path, "cpu", {}, {"factory": f"{__file__}:diffusers_layers"}).spec
    )
    with launched() as names:
        diffusers_layers("cpu")()
    assert not names
