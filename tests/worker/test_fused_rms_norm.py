import pytest
import torch
from diffusers.models.normalization import RMSNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.fused_rms_norm import cpu_kernel as cpu_rms_norm
from fusebench.worker.optimizations.fused_rms_norm.cpu_kernel import cpu_rms_norm as kernel
from fusebench.worker.optimizations.runtime.unsupported import Unsupported
from fusebench.worker.workloads.base import Workload
from fusebench.worker.workloads.weights import draw_parameters
from tests.worker.optimizations.layer_models import one_plus_norm, tokens

WIDTH = 77
LAYERS = {
    "diffusers": lambda: RMSNorm(WIDTH, 1e-5),
    "diffusers with bias": lambda: RMSNorm(WIDTH, 1e-3, bias=True),
    "diffusers without weight": lambda: RMSNorm(WIDTH, 1e-5, elementwise_affine=False),
    "t5": lambda: T5LayerNorm(WIDTH),
    "llama": lambda: LlamaRMSNorm(WIDTH),
    "gemma": lambda: GemmaRMSNorm(WIDTH),
    "torch": lambda: torch.nn.RMSNorm(WIDTH),
}


def fused(layer, x):
    draw_parameters(layer, 0)
    workload = Workload(lambda: lambda: layer(x), lambda: layer(x), layer)
    return LoadedSide(workload, create_backend("cpu"), [{"name": "fused_rms_norm"}])


@pytest.mark.parametrize("scale", [1, 1e-3], ids=["usual", "near epsilon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
@torch.no_grad()
def test_the_fused_layer_equals_the_original(make, dtype, scale):
    x = (torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0)) * scale).to(dtype)
    arm = fused(make().to(dtype), x)
    expected = arm.step()
    with arm.active():
        actual = arm.step()
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert arm.prove() == [
        {
            "name": "fused_rms_norm",
            "modules_matched": 1,
            "calls_per_step": 1,
            "refused": [],
            "shapes": None,
            "remark": "",
        }
    ]
    assert torch.equal(arm.step(), expected), "the baseline is restored"


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., :WIDTH],
        lambda x: x[..., ::2],
        lambda x: x[..., :WIDTH].transpose(0, 1),
        lambda x: x[:0, :, :WIDTH],
    ],
)
@torch.no_grad()
def test_inputs_need_not_be_contiguous(view):
    arm = fused(T5LayerNorm(WIDTH), view(torch.randn(3, 4, 2 * WIDTH)))
    expected = arm.step()
    with arm.active():
        torch.testing.assert_close(arm.step(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_the_kernel_rounds_every_16_bit_value_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight = torch.cat([every.float(), every.float() * 1.0004, every.float() * 0.997])
    stored = kernel(torch.ones(1, len(weight), dtype=dtype), weight, 0.0)[0]
    # Short rows take the scalar path, which is all that other processors have.
    scalar = [kernel(torch.ones(1, len(part), dtype=dtype), part, 0.0)[0] for part in weight.split(31)]
    torch.testing.assert_close(torch.cat(scalar), stored, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(stored, weight.to(dtype), rtol=0, atol=0, equal_nan=True)
    x = every[~(every.float().abs() > 1e18) | every.isinf()].reshape(-1, 1)
    expected = (x.float() * torch.rsqrt(x.float() ** 2 + 1)).to(dtype)
    torch.testing.assert_close(kernel(x, torch.ones(1), 1.0), expected, equal_nan=True)


@pytest.mark.parametrize("width", [2240, 2243], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_an_output_too_large_for_the_cache_is_right_on_two_threads(dtype, width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x, weight = torch.randn(4000, width).to(dtype), torch.randn(width)
    expected = (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5) * weight).to(dtype)
    torch.testing.assert_close(kernel(x, weight, 1e-5), expected)


def test_the_profile_shows_one_operator_in_place_of_the_decomposed_ones():
    arm = fused(T5LayerNorm(WIDTH), torch.randn(4, WIDTH))
    with torch.no_grad(), arm.active(), torch.profiler.profile() as profile:
        arm.step()
    names = {event.name for event in profile.events()}
    assert "fused::rms_norm" in names
    assert not names & {"aten::pow", "aten::mean", "aten::rsqrt", "aten::mul"}


def test_gradients_are_kept():
    x, layer = torch.randn(4, WIDTH, requires_grad=True), LlamaRMSNorm(WIDTH)
    arm = fused(layer, x)
    expected = torch.autograd.grad(arm.step().sin().sum(), [x, layer.weight])
    with arm.active():
        actual = torch.autograd.grad(arm.step().sin().sum(), [x, layer.weight])
    torch.testing.assert_close(actual, expected)


class OtherAxisRMSNorm(T5LayerNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.variance_epsilon) * self.weight


class EpsilonOutsideRMSNorm(T5LayerNorm):
    def forward(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon) * self.weight


class CentredNorm(T5LayerNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class GatedRMSNorm(T5LayerNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


@pytest.mark.parametrize("kind", [OtherAxisRMSNorm, EpsilonOutsideRMSNorm, CentredNorm, GatedRMSNorm])
def test_a_layer_with_another_meaning_is_refused(kind):
    with pytest.raises(NotApplied, match=f"1 x {kind.__name__} left alone"):
        fused(kind(WIDTH), torch.randn(2, WIDTH, WIDTH))


def test_refused_layers_are_listed_beside_the_fused_ones():
    (proof,) = fused(
        torch.nn.Sequential(T5LayerNorm(WIDTH), CentredNorm(WIDTH)), torch.randn(2, WIDTH)
    ).prove()
    assert proof["modules_matched"] == 1
    assert "CentredNorm" in proof["refused"][0]


def test_neither_the_class_nor_its_attributes_need_a_known_name():
    arm = fused(one_plus_norm(), tokens())
    plan = {"layers": [""], "eps": 0.03, "weight": "g", "one_plus_weight": True}
    assert arm.optimizations[0].plan["steps"] == [plan]


def test_without_a_c_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(Unsupported, match="needs a C compiler"):
        cpu_rms_norm._compile()
