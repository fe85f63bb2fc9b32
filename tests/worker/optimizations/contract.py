"""What every entry of the catalogue promises in a user's program: the plain model's answer, whatever they do.

Each use runs on a plain model and on one with the entry's exported recipe. A new entry is tested without
being listed, provided that `Denoiser` has a place for it.
"""

import copy
import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from fusebench.worker.optimizations.traits import catalogue, traits_of
from fusebench.worker.workloads.base import Workload
from tests.worker.optimizations import rotations, writers
from tests.worker.optimizations.layer_arms import drawn
from tests.worker.optimizations.layer_models import WIDTH, VideoBlock
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, recipe_of

WIDE = 128
TOLERANCES = {"same": 2e-4, "lower": 4e-2, "lossy": 6e-2}
FOR_TRAINING = {"checkpointing", "fused_optimizer"}
REMEMBERING = {"step_cache", "deep_cache", "skip_steps", "graph_replay"}
COMBINED = [
    "folded_batch_norm",
    "merged_linears",
    "half_weights",
    "fused_gate",
    "fused_rms_norm",
    "packed_weights",
]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDE)), 1e-3

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDE, WIDE) for _ in range(3))

    def forward(self, x, angles):
        q, k, v = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotations.halved(q, angles).to(v.dtype), rotations.halved(k, angles).to(v.dtype)
        return ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDE, WIDE) for _ in range(3))
        self.act, self.drop = nn.SiLU(), nn.Dropout(1.0)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.out, self.norm, self.mlp = Attention(), nn.Linear(WIDE, WIDE), Norm(), Mlp()

    def forward(self, hidden, prompt, angles):
        hidden = hidden + self.out(self.attention(hidden if prompt is None else hidden + prompt, angles))
        return hidden + self.mlp(self.norm(hidden))


class Denoiser(nn.Module):
    """Its first block does not see the prompt. The `small` one, for compilers, is only an MLP.

    One that `writes` first has a language model continue a text, and adds the logits to its prompt.
    A `unet` has a skip connection round its last block.
    """

    def __init__(self, small, writes=False, unet=False):
        super().__init__()
        self.small, self.writer = small, writers.quoter() if writes else None
        self.stem = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH))
        self.embed, self.head = nn.Linear(WIDTH, WIDE), nn.Sequential(nn.GELU(), nn.Linear(WIDE, WIDE))
        if not small:
            self.groups, self.video = nn.GroupNorm(4, WIDTH), VideoBlock()
            self.blocks = nn.ModuleList([Block(), Block()])
        self.unet = unet
        if unet:
            self.down_blocks, self.up_blocks = nn.ModuleList(self.blocks), nn.ModuleList([nn.Identity()])

    def forward(self, x, timestep, prompt, mask=None):
        if mask is not None:
            prompt = (prompt * mask[..., None]).sum(1, keepdim=True)
        if self.writer:
            prompt = prompt + writers.logits_of_zeros(self.writer, 3 + x.shape[3]).to(prompt.dtype)
        x = self.stem(x + timestep / 1e4)
        if self.small:
            return self.head(self.embed(x.flatten(2).mT) + prompt)
        tokens = functional.silu(self.groups(x)).flatten(2).mT.contiguous()
        hidden = self.embed(tokens + self.video(tokens, (2, x.shape[2] // 2, x.shape[3])))
        places = torch.arange(hidden.shape[1], device=x.device)[:, None]
        angles = places * torch.arange(1, 17, device=x.device) / 16
        for number, block in enumerate(self.blocks):
            before, hidden = hidden, block(hidden, prompt if number else None, angles)
        return self.head(hidden + before if self.unet else hidden)


class Case:
    """One set of entries, on one device."""

    def __init__(self, entries, device, folder=None):
        self.device, names = device, {entry["name"] for entry in entries}
        traits = list(map(traits_of, entries))
        self.writes = any(trait.get("generates") for trait in traits)
        self.small = self.writes or any(trait.get("compiles") for trait in traits)
        self.unet = "deep_cache" in names
        self.padded = "skip_padding" in names
        self.tolerance = max(TOLERANCES[trait["precision"]] for trait in traits)
        # FRACTAL_NZ is for 16-bit weights.
        self.dtype = torch.float16 if device != "cpu" and names == {"packed_weights"} else torch.float32
        self.tolerance = max(self.tolerance, 1e-2 if self.dtype == torch.float16 else 0)
        # The others keep nothing from one call to the next.
        self.calls = 3 if self.small or names & REMEMBERING else 1
        if self.writes:
            self.calls = 1
            self.tolerance = 0.15 if "int4_weights" in names else self.tolerance
            entries = [entry | writers.options_for(entry["name"]) for entry in entries]
        model = self.model()
        step = (lambda: self.train(model)) if names & FOR_TRAINING else (lambda: self.generate(model))
        self.arm = arm_of(
            Workload(lambda: step, step, model, may_train=True), *entries, device=device, folder=folder
        )
        assert all(calls(self.arm))
        self.recipe = recipe_of(self.arm)

    def model(self, seed=0):
        model = drawn(Denoiser(self.small, self.writes, self.unet))
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for tensor in model.state_dict().values():
                if tensor.is_floating_point():
                    tensor.mul_(0.25 + 1.25 * torch.rand(tensor.shape, generator=generator))
        return model.to(self.device, self.dtype)

    def inputs(self, seed=0, size=(2, WIDTH, 4, 3), timestep=900.0):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(size, generator=torch.Generator().manual_seed(size[0]))
        text = [torch.randn(WIDE, generator=generator)]
        if self.padded:
            mask = torch.arange(12) < torch.tensor([11, 2, 5][: size[0]])[:, None]
            text = [torch.randn(size[0], 12, WIDE, generator=generator) / 3, mask]
        return [value.to(self.device, self.dtype) for value in (x, torch.tensor(timestep), *text)]

    @torch.no_grad()
    def generate(self, model, timesteps=(900.0, 800.0, 700.0), cast=lambda value: value, **inputs):
        timesteps = timesteps[-self.calls :]
        return [model(*map(cast, self.inputs(timestep=timestep, **inputs))) for timestep in timesteps][-1]

    def train(self, model, **settings):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5, **settings)
        output = model(*self.inputs())
        output.float().square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        return output.detach()


def entries_for(device):
    """Each entry that can be removed, with every setting that a search tries on a CPU, and some together."""
    kind = device.partition(":")[0]
    found = []
    for name, traits in catalogue().items():
        if traits.get("permanent") or kind not in traits.get("devices", [kind]):
            continue
        if traits.get("generates") and not writers.IS_RECENT:
            continue
        if name == "torch_compile":
            # On a CPU, `freezing_compiler` stands for Inductor.
            tries = [{"backend": "npugraph_ex"}] if kind == "npu" else [{"frozen": True}, {}]
            tries += [{"mode": "reduce-overhead"}] * (kind == "cuda")
        elif name == "skip_padding":
            tries = [{"call_tokens": 1}]
        elif traits.get("runtime"):
            # Not every processor has bf16.
            tries = [{}] if find_spec(name) else []
        else:
            tries = [next(iter(traits.get("tries", [])), {})]
        found += [({"name": name, **options},) for options in tries]
    # oneDNN packs bf16 weights only on some processors, and CUDA has no packed form.
    packs_bf16 = device != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    left_out = "packed_weights" if kind == "cuda" else None if packs_bf16 else "half_weights"
    return [*found, tuple({"name": name} for name in COMBINED if name != left_out)]


def label(entries):
    return "+".join(
        "-".join(str(key if value is True else value) for key, value in entry.items()) for entry in entries
    )


def freezing_compiler(wrapper, graph, inputs):
    """As Inductor does when it freezes, it keeps the values that the weights have now."""
    return copy.deepcopy(graph).forward if torch._inductor.config.freezing else graph.forward


def without_inductor(patch):
    """Tracing stands for compiling. Like compiled code, a trace keeps the weights' present values."""
    packages = {}

    def export(module, tensors, **options):
        return copy.deepcopy(make_fx(module.forward)(*tensors))

    def package(graph, package_path, inductor_configs):
        packages[package_path] = SimpleNamespace(run=lambda tensors: graph(*tensors))

    patch.setattr(torch._TorchCompileInductorWrapper, "__call__", freezing_compiler)
    patch.setattr("torch.export.export", export)
    patch.setattr("torch._inductor.aoti_compile_and_package", package)
    patch.setattr(torch._C._aoti, "AOTIModelPackageLoader", lambda path, *options: packages.pop(path))
    writers.without_inductor(patch)


USES = {}


def use(optimised):
    """With `optimised`, no call may be left to the plain model."""

    def register(function):
        USES[function.__name__] = function, optimised
        return function

    return register


@use(optimised=True)
def other_shapes(case, model):
    for size in ((1, WIDTH, 2, 5), (3, WIDTH, 6, 2), (2, WIDTH, 4, 3)):
        yield case.generate(model, size=size)


@use(optimised=True)
def loading_weights(case, model):
    for seed, assign in ((1, False), (2, True)):
        model.load_state_dict(case.model(seed).state_dict(), assign=assign)
        yield case.generate(model)


@use(optimised=True)
def loading_weights_under_inference_mode(case, model):
    with torch.inference_mode():
        for seed, assign in ((1, True), (2, False)):
            model.load_state_dict(case.model(seed).state_dict(), assign=assign)
            yield case.generate(model)


@use(optimised=True)
def changing_weights_through_data(case, model):
    kept = model.head[1].weight.data
    for weight in model.parameters():
        weight.data += 0.3 * weight.data.flip(0)
    yield case.generate(model)
    kept[3] = 1
    yield case.generate(model)
    model.stem[1].running_mean.data.add_(2)
    yield case.generate(model)
    model.stem[0].weight.data = -model.stem[0].weight.data
    yield case.generate(model)


@use(optimised=True)
def averaging_weights(case, model):
    for ours, theirs in zip(model.state_dict().values(), case.model(1).state_dict().values(), strict=True):
        ours.copy_((ours + theirs) / 2)
    yield case.generate(model)


@use(optimised=False)
def training(case, model):
    if case.dtype == torch.float32:
        for settings in ({}, {"fused": True}):
            yield case.train(model, **settings)
            yield case.generate(model)


def layers_to_disturb(model):
    names = ["stem.0", "stem.1", "head.0", "head.1", "groups", "video.a.0", "video.a.1", "video.d"]
    names += [f"blocks.1.{name}" for name in ("attention.k", "out", "norm", "mlp.act", "mlp.up")]
    # The guards are the same on every device, and a call on the hollow card is slow.
    names = names if model.embed.weight.is_cpu else ["stem.0", "blocks.1.out", "blocks.1.mlp.act"]
    names += ["writer.lm_head", "writer.model.layers.0.mlp.act_fn"]
    return [(name, layer) for name, layer in model.named_modules() if name in names]


@use(optimised=False)
def hooks(case, model):
    for _, layer in layers_to_disturb(model):
        with layer.register_forward_hook(lambda layer, args, output: output.float().sin().to(output.dtype)):
            yield case.generate(model, (900.0, 800.0))
    seen = []
    with nn.modules.module.register_module_forward_hook(
        lambda layer, args, output: seen.append(output.clone()) if torch.is_tensor(output) else None
    ):
        case.generate(model, (900.0,))
    yield seen[0].float()


@use(optimised=False)
def wrapping_a_forward(case, model):
    for _, layer in [*layers_to_disturb(model), ("", model)]:
        before = layer.forward
        layer.forward = lambda *args, before=before: 1 - before(*args)
        yield case.generate(model, (900.0, 800.0))
        layer.forward = before


@use(optimised=False)
def replacing_a_layer(case, model):
    other = case.model(1)
    for name, layer in layers_to_disturb(model):
        model.set_submodule(name, nn.Sequential(other.get_submodule(name), nn.Tanh()))
        yield case.generate(model, (900.0, 800.0))
        model.set_submodule(name, layer)
    yield case.generate(model)


@use(optimised=False)
def changing_a_setting(case, model):
    for layer in model.modules():
        if hasattr(layer, "eps"):
            layer.eps = 5.0
    yield case.generate(model)


@use(optimised=False)
def another_type_or_device(case, model):
    yield case.generate(model.to("cpu", torch.float64), cast=lambda value: value.to("cpu", torch.float64))
    model.load_state_dict(case.model(1).state_dict())
    yield case.generate(model.to(case.device, case.dtype))


@use(optimised=False)
def training_mode(case, model):
    yield case.generate(model.train())
    yield case.generate(model.eval())


@use(optimised=True)
def copying_and_pickling(case, model):
    torch.save(model, file := io.BytesIO())
    assert b"recipe_parts" not in file.getvalue()
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        other.load_state_dict(case.model(1).state_dict())
        yield case.generate(other)
    yield case.generate(model)


@use(optimised=True)
def calling_a_layer_by_itself(case, model):
    with torch.no_grad():
        yield model.stem[0](case.inputs()[0])


@use(optimised=False)
def threads(case, model):
    def generate(seed):
        if case.device != "cpu":
            torch.get_device_module(case.device).set_device(case.device)
        start.wait()
        if seed:
            return [case.generate(model, seed=seed) for _ in range(2)]
        # One thread needs the plain weights meanwhile.
        return [model(*case.inputs()).detach(), torch.no_grad()(model.stem)(case.inputs()[0])]

    start = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(generate, range(3)):
            yield from outputs


@use(optimised=True)
def keeping_outputs(case, model):
    yield from [case.generate(model, seed=seed) for seed in range(3)]


@use(optimised=False)
def a_cancelled_generation(case, model):
    def cancel(*_):
        raise KeyboardInterrupt

    case.generate(model, (900.0, 800.0))
    yield case.generate(model, (600.0, 500.0), seed=1)
    for _, layer in layers_to_disturb(model)[-5:]:
        with layer.register_forward_hook(cancel), suppress(KeyboardInterrupt):
            case.generate(model, (900.0,))
        yield case.generate(model, (600.0,), seed=2)


_PLAIN_RESULTS = {}


def plain_results(case, name):
    key = name, case.padded, case.device, case.small, case.writes, case.unet, case.dtype, case.calls
    if key not in _PLAIN_RESULTS:
        _PLAIN_RESULTS[key] = list(USES[name][0](case, case.model()))
    return _PLAIN_RESULTS[key]


def check_use(case, name):
    function, optimised = USES[name]
    model = case.recipe.apply(case.model())
    case.generate(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if optimised else "ignore", "This call runs without")
        actual = list(function(case, model))
    for number, (ours, theirs) in enumerate(zip(actual, plain_results(case, name), strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        assert error_of(ours.cpu(), theirs.cpu()) <= case.tolerance, number


def attributes(model):
    return [dict(vars(layer)) for layer in model.modules()]


def check_state_and_removal(case):
    model, plain = case.model(), case.model()
    before = attributes(model)
    case.recipe.apply(model)
    case.recipe.warm_up(model)
    with case.arm.active():
        case.arm.workload.module.load_state_dict(plain.state_dict())
        torch.testing.assert_close(
            case.generate(model), case.generate(case.arm.workload.module), rtol=0, atol=0
        )
    checkpoint = model.state_dict()
    assert list(checkpoint) == list(plain.state_dict())
    for name, expected in plain.state_dict().items():
        torch.testing.assert_close(checkpoint[name], expected, rtol=0, atol=0, check_stride=True)
    assert case.recipe.remove(model) is model
    assert attributes(model) == before
    assert torch.equal(case.generate(model), case.generate(plain))
    with pytest.raises(RuntimeError, match="not applied"):
        case.recipe.remove(model)
