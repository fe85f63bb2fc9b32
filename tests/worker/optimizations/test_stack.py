"""What the shared core does for every entry, beyond the contract."""

import copy
import gc
import runpy
import threading
import weakref
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.runtime.handle import observer
from fusebench.worker.optimizations.runtime.stack import Stack
from fusebench.worker.optimizations.traits import catalogue, options_class
from fusebench.worker.precision import products_by_dtype
from fusebench.worker.workloads.base import Workload
from tests.worker.optimizations import contract
from tests.worker.optimizations.layer_arms import drawn
from tests.worker.optimizations.whole_model import (
    arm_of,
    calls,
    error_of,
    exported,
    inference,
    recipe_of,
    stepped,
)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).eval()


def whisper():
    torch.manual_seed(0)
    sizes = {
        f"{half}_{size}": count
        for half in ("encoder", "decoder")
        for size, count in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=40,
        num_mel_bins=8,
        d_model=16,
        max_source_positions=6,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    model, audio = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(12, 8)

    def step():
        # As feature extraction does. NumPy has no bf16.
        features = torch.from_numpy((torch.eye(8) @ audio.T).numpy())
        return model.generate(features[None], min_new_tokens=2, max_new_tokens=2)

    return Workload(lambda: step, step, model)


@pytest.mark.parametrize("name", ["autocast", "half_weights"])
def test_lower_precision_covers_all_of_generate_and_nothing_before_it_in_the_variant_and_the_recipe(name):
    workload, fresh = whisper(), whisper()
    total, arm = products_by_dtype(workload.probe).total(), arm_of(workload, name)
    entries = {(entry["layer"], entry["method"]) for entry in workload.outline["entries"]}
    assert entries == {("", "generate"), ("", "forward"), ("model.encoder", "forward")}
    recipe = recipe_of(arm)
    recipe.warm_up(recipe.apply(fresh.module))
    for step in (lambda: stepped(arm), fresh.probe):
        assert products_by_dtype(step) == {"float32": 1, "bfloat16": total - 1}


def test_autocast_sees_each_update_within_a_step(cases):
    case = runpy.run_path(str(cases / "gate/autocast-cache-in-step/model.py"))
    losses = []
    for by_hand, handed in ((True, True), (False, True), (False, False)):
        torch.manual_seed(0)
        step, model = case["two_pass"]("cpu")
        start, workload = (
            copy.deepcopy(model.state_dict()),
            Workload(lambda step=step: step, step, model if handed else None),
        )
        if by_hand:
            case["in_each_call"](model)
        arm = arm_of(workload, *["autocast"] * (not by_hand))
        model.load_state_dict(start)
        losses.append(stepped(arm))
    assert losses[0].equal(losses[1]) and losses[0].equal(losses[2])


def test_sides_share_a_model_switch_without_deriving_and_free_their_weights(monkeypatch):
    model, x = mlp(), torch.randn(4, 128)
    workload, before = inference(model, x), contract.attributes(model)
    arms = [arm_of(workload, entry) for entry in ({"half_weights": "bf16"}, {"half_weights": "fp16"})]
    plain, outputs, seen = workload.probe(), list(map(stepped, arms)), []
    assert error_of(outputs[0], plain) > 3 * error_of(outputs[1], plain) > 0
    with monkeypatch.context() as patch:
        patch.setattr(Stack, "_made", None)
        for arm, output in 2 * list(zip(arms, outputs, strict=True)):
            assert stepped(arm).equal(output) and workload.probe().equal(plain)
            assert contract.attributes(model) == before
    with monkeypatch.context() as patch:
        linear = nn.functional.linear
        patch.setattr(
            nn.functional,
            "linear",
            lambda x, weight, bias: seen.append(weakref.ref(weight)) or linear(x, weight, bias),
        )
        stepped(arms[0])
    assert seen[0]().dtype == torch.bfloat16
    arms[0].close()
    assert seen[0]() is None and stepped(arms[0]).equal(plain) and stepped(arms[1]).equal(outputs[1])


def test_compiled_sides_neither_serve_nor_evict_each_other(monkeypatch):
    graphs = []

    def compile_graph(wrapper, graph, inputs):
        graphs.append(number := len(graphs))
        return lambda *args: [output * 0 + number for output in graph(*args)]

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_graph)
    workload = inference(nn.Sequential(nn.ReLU()), torch.ones(1))
    with torch._dynamo.config.patch(recompile_limit=2):
        arms = [arm_of(workload, "torch_compile") for _ in range(3)]
        assert [int(stepped(arm)) for arm in arms * 2] == [0, 1, 2] * 2


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="the processor cannot pack bf16")
def test_one_handle_comes_off_and_the_later_ones_are_made_without_it():
    model, x = mlp(), torch.randn(4, 128)
    stack = exported(arm_of(inference(model, x), "half_weights", "packed_weights"), model)._recipe.stack
    lowered, plain = inference(model, x).probe(), inference(mlp(), x).probe()
    stack.handles[0].remove()
    assert (
        error_of(inference(model, x).probe(), plain) < 1e-5 < error_of(lowered, plain)
        and len(stack.handles) == 1
    )


@pytest.mark.parametrize(
    "name",
    [
        name
        # Only the root of this model could take a mask.
        for name in sorted(catalogue().keys() - {"skip_padding"})
        if hasattr(options_class(name), "layers") and "cpu" in catalogue()[name].get("devices", ["cpu"])
    ],
)
def test_an_entry_keeps_to_the_layers_that_are_named(name):
    if catalogue()[name].get("runtime") and not find_spec(name):
        pytest.skip(f"{name} is not installed")
    model, size = (
        drawn(contract.Denoiser(small=False)),
        (1, 16, 2, 2) if name == "int4_weights" else (2, 16, 4, 3),
    )
    workload = inference(model, torch.randn(size), torch.tensor(1.0), torch.ones(128))
    arm = arm_of(workload)
    within = arm.find({"name": name})["targets"][-1].split(".")[:2] or [""]
    chosen = ".".join(within) if within[0] == "blocks" else within[0] or "head"
    targets = arm.find({"name": name, "layers": [chosen]})["targets"]
    assert targets and all(f"{target}.".startswith(f"{chosen}.") for target in targets)
    with pytest.raises(NotApplied, match="has no layer 'gone'"):
        arm.find({"name": name, "layers": ["gone"]})


def test_a_layer_at_which_fp32_meets_16_bit_weights_can_still_be_replaced():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 3, 3)
    arm = arm_of(inference(model, x), "half_weights", "conv1x1_as_matmul")
    assert calls(arm) == [1, 1] and 0 < error_of(stepped(arm), arm.step()) < 2e-2


def test_one_block_in_16_bits_takes_and_gives_fp32():
    model, x = mlp(), torch.randn(4, 128)
    arm = arm_of(inference(model, x), {"half_weights": {"layers": "0"}})
    assert products_by_dtype(lambda: stepped(arm)) == {"bfloat16": 1, "float32": 1}


def test_a_side_whose_every_call_is_the_plain_one_is_not_applied():
    model, x = mlp(), torch.randn(4, 128)
    arm = arm_of(inference(model, x), "packed_weights")
    warning = pytest.warns(UserWarning, match="0 has a new hook")
    with (
        model[0].register_forward_hook(lambda *_: None),
        warning,
        pytest.raises(NotApplied, match="plain model ran"),
    ):
        arm.prove()
    assert calls(arm) == [2]


@torch.no_grad()
def test_what_another_thread_cannot_safely_do_during_a_call_raises():
    model, x, inside, done = (
        nn.Sequential(*mlp(), nn.Identity()),
        torch.randn(4, 128),
        threading.Event(),
        threading.Event(),
    )
    exported(arm_of(inference(model, x), "half_weights"), model)
    model[3].register_forward_hook(observer(lambda *_: (inside.set(), done.wait(), None)[-1]))
    running = threading.Thread(target=torch.no_grad()(model), args=[x])
    running.start(), inside.wait()
    try:
        assert model.state_dict()["0.weight"].dtype == torch.float32
        with pytest.raises(RuntimeError, match="between its calls"):
            copy.deepcopy(model)
        model[0].weight.data += 1
    finally:
        done.set(), running.join()
    with pytest.raises(RuntimeError, match="written to while the model ran"):
        model(x)
    assert error_of(model(x), mlp()(x)) < 2e-2


@torch.no_grad()
def test_a_write_from_outside_torch_is_followed_after_reset_and_data_is_as_before_after_removal():
    model, x = mlp(), torch.randn(4, 128)
    recipe = recipe_of(arm := arm_of(inference(model, x), "packed_weights"))
    arm.close()
    recipe.apply(model)(x)
    model[2].weight.detach().numpy()[:] = 0
    recipe.reset(model)
    assert model(x).equal(model[2].bias.expand(4, -1))
    recipe.remove(model), gc.collect()
    version = model[2].weight._version
    model[2].weight.data.add_(1)
    assert model[2].weight._version == version


def test_a_recipe_refuses_a_norm_with_another_epsilon():
    model, other = nn.Sequential(nn.RMSNorm(8, eps=0.1)), nn.Sequential(nn.RMSNorm(8, eps=0.5))
    with pytest.raises(LookupError, match="other settings"):
        exported(arm_of(inference(model, torch.randn(2, 8)), "fused_rms_norm"), other)


def test_a_copy_cannot_share_a_closure_that_a_users_function_left(tmp_path):
    (tmp_path / "wrapping_change.py").write_text("def apply(module):\n    return lambda x: module(x) + 1")
    model = exported(arm_of(inference(mlp(), torch.ones(128)), f"{tmp_path}/wrapping_change.py:apply"), mlp())
    assert model(torch.ones(128)).equal(mlp()(torch.ones(128)) + 1)
    with pytest.raises(RuntimeError, match="before the recipe is applied"):
        copy.deepcopy(model)
