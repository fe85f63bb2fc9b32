"""ONNX Runtime and OpenVINO, for real, on tiny models."""

import copy
import json
import os
import warnings
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fusebench.worker.backends.kineto import profile_steps
from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.finding.runtimes import InRuntime
from fusebench.worker.optimizations.openvino.apply import core
from fusebench.worker.runtime_kernels import recorded_into
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, inference, recipe_of, stepped

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="the runtimes are not installed")

WORDS, WIDTH = 50, 64
TELEMETRY = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        with torch.no_grad():
            # One scale for all of this layer's output leaves nothing of the other channels.
            self.layers[1].bias[0] = 300
            self.layers[2].weight[:, 0] = 0.1
            self.layers[2].bias -= 30

    def forward(self, ids, unused=None):
        return {"hidden": self.layers(self.words(ids)), "known": ids > 3, "note": None}


def ids(*shape):
    return torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that each runtime converts the encoder once."""
    return tmp_path_factory.mktemp("built")


@pytest.fixture(params=list(TELEMETRY))
def name(request):
    return request.param


def encoder_in(folder, name, **options):
    return arm_of(inference(Encoder(), ids(8, 24), torch.ones(1)), {name: options}, folder=folder)


@torch.no_grad()
def test_a_recipe_loads_its_artefact_and_serves_other_batches_and_lengths(folder, name, monkeypatch):
    arm = encoder_in(folder, name)
    assert calls(arm) == [1] and os.environ[TELEMETRY[name]] == "1"
    monkeypatch.setattr("torch.export.export", None)
    model, plain = recipe_of(arm).apply(Encoder().eval()), Encoder()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for shape in ((8, 24), (1, 1), (3, 70)):
            ours, theirs = (side(ids(*shape), torch.ones(1)) for side in (model, plain))
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    for beyond in (WORDS, -1):
        with pytest.raises(IndexError, match="50 rows"):
            model(torch.full((2, 2), beyond), torch.ones(1))
    with pytest.warns(UserWarning, match=f"{name} was built for other inputs"):
        assert torch.equal(model(ids(2, 2))["hidden"], plain(ids(2, 2))["hidden"])


def test_a_recipe_does_not_quote_the_models_source(folder, name, tmp_path):
    recipe_of(encoder_in(folder, name), tmp_path)
    artefacts = [file.read_bytes() for file in (tmp_path / "files").rglob("model.*")]
    assert artefacts and not any(b"test_runtimes.py" in content for content in artefacts)


def test_the_trace_has_the_runtimes_own_kernels(folder, name, tmp_path):
    arm, trace = encoder_in(folder, name), tmp_path / "trace.json"
    options = {"warmup_steps": 1, "steps": 2, "shapes": False, "memory": False, "stacks": False}
    with arm.active(), recorded_into(trace):
        profile_steps(arm.step, lambda: None, tmp_path, options, cuda=False)
    events = json.loads(trace.read_text())["traceEvents"]
    ranges = [event for event in events if event.get("name") == name]
    kernels = [event for event in events if event.get("name", "").startswith(f"{name}::")]
    assert len(ranges) == 2 and any(kernel["name"].endswith(" fp32") for kernel in kernels)
    assert sum(kernel["dur"] for kernel in kernels) <= sum(call["dur"] for call in ranges)


@torch.no_grad()
def test_int8_leaves_out_the_layer_that_suffers_and_never_runs_with_other_weights(folder, name, monkeypatch):
    times_s = InRuntime._times_s

    def alike(self, engine, artefacts):
        """Layers this small save nothing, so each that the profile names is given one saving."""
        assert set(times_s(self, engine, artefacts)) == {"layers.0", "layers.1", "layers.2"}
        return dict.fromkeys(times_s(self, engine, artefacts), 1 if engine.tied_to else 2)

    monkeypatch.setattr(InRuntime, "_times_s", alike)
    plain, given = Encoder(), (ids(8, 24), torch.ones(1))
    whole, mixed = (encoder_in(folder, name, int8=True, share=share) for share in (None, 0.9))
    errors = [error_of(stepped(arm)["hidden"], plain(*given)["hidden"]) for arm in (whole, mixed)]
    assert 1e-4 < errors[1] < errors[0] / 3
    assert "layers.2" in mixed.optimizations[0].plan["refused"][0]
    model = recipe_of(mixed).apply(Encoder().eval())
    assert torch.equal(model(*given)["hidden"], stepped(mixed)["hidden"])
    for side in (model, plain):
        side.layers[0].weight.mul_(-2)
    with pytest.warns(UserWarning, match="without int8"):
        assert error_of(model(*given)["hidden"], plain(*given)["hidden"]) < 1e-4


def with_a_loud_token(x, layer):
    x[..., 0, :] *= 300


def with_a_loud_channel(x, layer):
    x[..., 0] *= 100
    layer.weight[:, 0] /= 100


def with_the_largest_sums(x, layer):
    x.copy_(1 + x / 100), layer.weight.fill_(1)


def with_a_silent_token(x, layer):
    x[..., 0, :] = 0


@pytest.mark.parametrize("shape", [(24, WIDTH), (2, 12, WIDTH)])
@pytest.mark.parametrize(
    "spoil", [with_a_loud_token, with_a_loud_channel, with_the_largest_sums, with_a_silent_token]
)
@torch.no_grad()
def test_every_token_keeps_its_precision_in_the_int8_of_onnxruntime(tmp_path, spoil, shape):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH)), torch.randn(shape)
    spoil(x, model[0])
    arm = arm_of(inference(model, x), {"onnxruntime": {"int8": True}}, folder=tmp_path)
    errors = (stepped(arm) - model(x)).norm(dim=-1) / model(x).norm(dim=-1)
    assert 1e-5 < errors.max() < 0.03


@torch.no_grad()
def test_channels_that_were_quiet_in_the_timed_inputs_keep_their_precision_in_others(tmp_path):
    torch.manual_seed(0)
    model, later = nn.Sequential(nn.Linear(WIDTH, WIDTH)), torch.randn(24, WIDTH)
    timed = later * torch.where(torch.arange(WIDTH) < 4, 1e-4, 1)
    arm = arm_of(inference(model, timed), {"onnxruntime": {"int8": True}}, folder=tmp_path)
    expected = model(later)
    assert 1e-4 < error_of(recipe_of(arm).apply(copy.deepcopy(model))(later), expected) < 0.015


@torch.no_grad()
def test_a_nan_reaches_the_output_of_its_own_token_in_int8(tmp_path, name):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH)), torch.randn(24, WIDTH)
    arm = arm_of(inference(model, x.clone()), {name: {"int8": True}}, folder=tmp_path)
    x[3, 5] = x[7, 0] = torch.nan
    assert torch.equal(recipe_of(arm).apply(copy.deepcopy(model))(x).isnan(), model(x).isnan())


@torch.no_grad()
def test_a_part_without_a_linear_layer_does_not_keep_the_others_out_of_int8(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(WIDTH, WIDTH)), torch.randn(2, 4, WIDTH)
    arm = arm_of(inference(model, x), {"onnxruntime": {"int8": True, "layers": ["0", "1"]}}, folder=tmp_path)
    assert calls(arm) == [2] and 1e-4 < error_of(stepped(arm), model(x)) < 0.03


@torch.no_grad()
def test_a_layer_that_is_called_twice_is_right_in_int8(tmp_path, name):
    torch.manual_seed(0)
    model, x = nn.Sequential(layer := nn.Linear(WIDTH, WIDTH), nn.Tanh(), layer), torch.randn(2, 12, WIDTH)
    arm = arm_of(inference(model, x), {name: {"int8": True}}, folder=tmp_path)
    assert 1e-4 < error_of(stepped(arm), model(x)) < 0.05


def test_a_convolution_with_its_norm_folded_in_can_be_left_out_of_int8(tmp_path, monkeypatch):
    times_s = InRuntime._times_s

    def alike(self, engine, artefacts):
        found = times_s(self, engine, artefacts)
        assert set(found) == {"0", "3"}
        return dict.fromkeys(found, 1 if engine.tied_to else 2)

    monkeypatch.setattr(InRuntime, "_times_s", alike)
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(32, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(2)]
    model, x = nn.Sequential(*blocks[0], *blocks[1]).eval(), torch.randn(1, 32, 24, 24)
    model[1].bias.data[:] = model[4].bias.data[:] = 0.1
    # One scale for this input leaves nothing of the channels that count.
    x[:, 0], model[0].weight.data[:, 0] = 300, 0
    arm = arm_of(inference(model, x), {"openvino": {"int8": True, "share": 0.6}}, folder=tmp_path)
    assert 1e-4 < error_of(stepped(arm), model(x).detach()) < 0.05


def test_openvino_computes_in_bf16_only_when_it_is_asked_to(folder):
    expected = Encoder()(ids(8, 24))["hidden"].detach()
    assert error_of(stepped(encoder_in(folder, "openvino"))["hidden"], expected) < 1e-4
    if "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        arm = encoder_in(folder, "openvino", dtype="bf16")
        assert error_of(stepped(arm)["hidden"], expected) > 1e-3
        assert arm.optimizations[0].precision == "bfloat16"
    else:
        with pytest.raises(NotApplied, match="no bf16 instructions"):
            encoder_in(folder, "openvino", dtype="bf16")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if x.sum() > -1e9 else x
        return x


def test_where_the_whole_model_will_not_export_its_parts_do(tmp_path):
    model, x = Branching(), torch.randn(1, 8)
    arm = arm_of(inference(model, x), "openvino", folder=tmp_path)
    (proof,) = arm.prove()
    assert (arm.optimizations[0].plan["targets"], proof["calls_per_step"]) == (["blocks.0", "blocks.1"], 2)
    assert proof["refused"][0].startswith("The whole model is not exported")
    assert error_of(stepped(arm), model(x).detach()) < 1e-5


def test_a_model_in_16_bits_is_refused_with_the_remedy(tmp_path):
    workload = inference(nn.Linear(4, 4).bfloat16(), torch.ones(1, 4).bfloat16())
    with pytest.raises(NotApplied, match="Load the model in fp32"):
        arm_of(workload, "openvino", folder=tmp_path)


def test_an_evaluation_that_escapes_the_lower_precision_is_refused(folder):
    arm = encoder_in(folder, "openvino", int8=True)
    model, scored = arm.workload.module, torch.no_grad()
    with arm.active():
        with arm.lowered_throughout():
            scored(model)(ids(2, 5), torch.ones(1))
        for escaping, reason in (
            (lambda: model(ids(2, 5), torch.ones(1)), "records gradients"),
            (lambda: scored(model)(ids(2, 5)), "Call it as the step does"),
            (lambda: scored(model.layers)(torch.ones(WIDTH)), "Call it as the step does"),
        ):
            with pytest.raises(NotApplied, match=reason), arm.lowered_throughout():
                escaping()


def test_an_evaluation_with_too_many_rows_for_int4_is_refused():
    arm = arm_of(inference(nn.Sequential(nn.Linear(256, 256)), torch.randn(1, 256)), "int4_weights")
    with arm.active(), torch.no_grad():
        with arm.lowered_throughout():
            arm.workload.module(torch.ones(2, 256))
        with pytest.raises(NotApplied, match="Call it as the step does"), arm.lowered_throughout():
            arm.workload.module(torch.ones(64, 256))


class Configured(nn.Linear):
    def __init__(self, mean):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.mean, self.config = np.full(4, mean, np.float32), SimpleNamespace(scale=1)

    def forward(self, x):
        return super().forward(x - torch.as_tensor(self.mean)) * self.config.scale


@torch.no_grad()
def test_a_runtime_follows_numpy_constants_and_a_changed_config(tmp_path):
    x = torch.ones(2, 4)
    recipe = recipe_of(arm_of(inference(Configured(0), x), "openvino", folder=tmp_path))
    model, plain = recipe.apply(Configured(5).eval()), Configured(5)
    for scale in (1, 3):
        model.config.scale = plain.config.scale = scale
        with pytest.warns(UserWarning, match="differ from those of the tuning"):
            torch.testing.assert_close(model(x), plain(x))
