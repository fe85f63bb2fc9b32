"""Every per-layer entry at once, on tiny copies of real architectures, and then as a recipe applies them."""

import copy

import pytest
import torch
import transformers

from tests.worker.optimizations.layer_arms import calls, checked, drawn
from tests.worker.optimizations.layer_models import Wired
from tests.worker.optimizations.whole_model import arm_of, error_of, exported, sana, stepped

TEXT = {"vocab_size": 50, "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
DECODER = TEXT | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
T5 = {"vocab_size": 50, "num_layers": 1, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
DECODERS_PLACES = {"merged_linears": 10, "fused_gate": 2, "fused_rms_norm": 5}
MODELS = {
    "Llama": (DECODER, DECODERS_PLACES),
    "Gemma": (DECODER, DECODERS_PLACES),
    "T5": (
        T5 | {"feed_forward_proj": "gated-gelu"},
        {"merged_linears": 12, "fused_gate": 2, "fused_rms_norm": 7},
    ),
    "ViT": (TEXT | {"intermediate_size": 24, "image_size": 16, "patch_size": 8}, {"merged_linears": 6}),
    "ResNet": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        {"folded_batch_norm": 9, "conv1x1_as_matmul": 6},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_hub_architecture(name):
    settings, places = MODELS[name]
    inner = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings))
    keys = [inner.main_input_name, *["decoder_input_ids"] * (name == "T5")]
    model = drawn(Wired(lambda self, x: self.inner(**dict.fromkeys(keys, x))[0], inner=inner))
    x = torch.randn(2, 3, 16, 16) if keys == ["pixel_values"] else torch.randint(50, (2, 5))
    fresh = copy.deepcopy(model)
    arm = checked(model, [x], *places, tolerance=1e-4)
    assert calls(arm) == list(places.values())
    assert not any(entry.plan["refused"] for entry in arm.optimizations)
    with torch.no_grad():
        assert torch.equal(exported(arm, fresh)(x), stepped(arm))


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize(
    ("places", "tolerance"),
    [
        ({"fused_rms_norm": 5, "conv1x1_as_matmul": 2, "turned_temporal_conv": 1}, 1e-5),
        ({"merged_linears": 5, "fused_conv_gate": 1, "fused_rms_norm": 5}, 1e-5),
        ({"merged_linears": 5, "half_weights": None, "channels_last": None, "fused_conv_gate": 1}, 3e-2),
    ],
)
def test_sana_video(tmp_path, places, tolerance):
    workload = sana(tmp_path, head_dim=16, text_dim=16)
    expected = workload.probe()
    arm = arm_of(workload, *places)
    for wanted, counted in zip(places.values(), calls(arm), strict=True):
        assert wanted in (None, counted)
    with arm.active():
        assert error_of(workload.probe(), expected) < tolerance
