"""Small models with code between their layers, and a way to run an entry on one."""

from contextlib import contextmanager

import torch
import transformers

from fusebench.config.kind import kind_of
from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.finding.inline_trials import count_fused
from fusebench.worker.optimizations.finding.outlining import outline_of
from fusebench.worker.optimizations.runtime.stack import Stack
from fusebench.worker.workloads import Request, build_workload
from fusebench.worker.workloads.base import Workload


class Odd(torch.nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code

    def forward(self, *tensors):
        return self.code(*tensors)


def workload_of(model, *args, **kwargs):
    step = torch.no_grad()(lambda: model(*args, **kwargs))
    return Workload(new_stepper=lambda: step, probe=step, module=model.eval())


def tokens(device="cpu", length=7):
    """Two texts, of which the second is padded."""
    ids = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def _drawn(kind, config, attention, device):
    torch.manual_seed(0)
    config._attn_implementation = attention
    model = kind(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, *((0, 0.2) if parameter.dim() > 1 else (1, 0.3)))
    return model.to(device)


def llama(attention="eager", device="cpu", dtype=torch.float32):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes)
    model = _drawn(transformers.LlamaForCausalLM, config, attention, device).to(dtype)
    return workload_of(model, **tokens(device), use_cache=False)


def t5(attention="eager", device="cpu"):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    model, given = _drawn(transformers.T5Model, config, attention, device), tokens(device)
    return workload_of(model, **given, decoder_input_ids=given["input_ids"][:, :4], use_cache=False)


def vit(attention="eager", device="cpu"):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=4, **sizes)
    model = _drawn(transformers.ViTModel, config, attention, device)
    return workload_of(model, torch.randn(2, 3, 16, 16).to(device))


def sana(device="cpu", dtype="fp32"):
    sizes = {"depth": 2, "heads": 2, "head_dim": 12, "frames": 2, "height": 4, "width": 6, "text_dim": 16}
    params = kind_of("sana-video").complete({**sizes, "text_tokens": 8, "dtype": dtype})
    return build_workload("sana-video", Request(device, params, {}, None, None))


def arm_with(workload, *entries):
    """Finding the entries must leave every layer as it was."""
    device = next((str(weight.device) for weight in workload.module.parameters()), None)
    before = [vars(layer).get("forward") for layer in workload.module.modules()]
    try:
        device = device or ("npu:1" if hasattr(torch, "npu") else "cpu")
        return LoadedSide(workload, create_backend(device), [{"name": entry} for entry in entries])
    finally:
        assert [vars(layer).get("forward") for layer in workload.module.modules()] == before


def find(entry, workload):
    return arm_with(workload, entry).optimizations[0].plan


@contextmanager
def applied(entry, workload):
    arm = arm_with(workload, entry)
    with arm.active():
        yield arm.optimizations[0].plan


def forced(apply, model, **step):
    """Put a step on a model without finding it."""
    stack = Stack(model, outline_of(Workload(None, lambda: None, model)))
    stack.add(lambda: apply(model, **step))
    stack.on()


def fused_calls(entry, step):
    return count_fused(entry.removeprefix("fused_"), step)


def first(output):
    return (output if isinstance(output, torch.Tensor) else output[0]).cpu()


def check(entry, workload, calls, tolerance=2e-5):
    """The entry changes no output, and fuses this many calls. Returns its plan."""
    expected = first(workload.probe())
    with applied(entry, workload) as plan:
        assert (counted := fused_calls(entry, workload.probe)) == calls, (counted, plan)
        actual = first(workload.probe())
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_stride=True)
    assert fused_calls(entry, workload.probe) == 0
    return plan


def check_five_changes(workload, device, tolerance=1e-5):
    """Those of Ascend's recipe, on a Sana-Video of two blocks."""
    calls = {
        "conv1x1_as_matmul": 4,
        "turned_temporal_conv": 2,
        "fused_rms_norm": 9,
        "fused_rotary": 4,
        "fused_attention": 2,
    }
    expected = first(workload.probe()).float()
    arm = LoadedSide(workload, create_backend(device), [{"name": name} for name in calls])
    proved = {one["name"]: (one["calls_per_step"], one["refused"]) for one in arm.prove()}
    assert proved == {name: (count, []) for name, count in calls.items()}, proved
    with arm.active():
        assert (first(workload.probe()) - expected).norm() / expected.norm() < tolerance


def operators(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.key for event in profile.key_averages()}
