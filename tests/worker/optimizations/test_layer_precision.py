import math

import pytest
import torch
from torch import nn

from fusebench.config.loading import config_from_data
from fusebench.errors import InputError
from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.autocast import find as autocast
from fusebench.worker.optimizations.finding import layer_precision
from fusebench.worker.optimizations.finding.layer_precision import LayerScore, chosen, left_alone
from fusebench.worker.optimizations.finding.site import Site
from tests.worker.optimizations.whole_model import arm_of, error_of, exported, inference, stepped

SCORES = [
    LayerScore("large", error=0.02, saving_s=8),
    LayerScore("small", error=0.02, saving_s=1),
    LayerScore("exact", error=0.001, saving_s=1),
    LayerScore("slower", error=0, saving_s=-1),
]


def spoiled(width=32):
    """Its second layer subtracts two large numbers, which 16 bits cannot do."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(2)), nn.Identity())
    spoiler = nn.Linear(width, width)
    with torch.no_grad():
        spoiler.weight.add_(300 * torch.tensor([1.0, -1.0]).repeat(width // 2))
    return nn.Sequential(spoiler, *model), torch.randn(24, width // 2).repeat_interleave(2, 1)


def test_of_two_layers_with_one_error_the_one_that_saves_more_is_taken():
    assert chosen(SCORES, 0.9) == ["exact", "large"]
    assert chosen(SCORES, 1) == ["exact", "large", "small"]
    sensitive, slow = left_alone(SCORES, ["exact", "large"], "int8")
    assert "small (2.0e-02)" in sensitive and "save no time: slower" in slow


def test_a_layer_that_overflows_is_never_taken():
    assert chosen([*SCORES, LayerScore("overflows", math.inf, 0.01)], 1) == ["exact", "large", "small"]
    with pytest.raises(NotApplied, match="no layer saves time"):
        chosen(SCORES[-1:], 1)


def test_calls_that_are_alike_are_timed_once_and_counted_each_time():
    first, other, timed = nn.Linear(4, 4), nn.Linear(4, 4), []
    site = Site(inference(nn.Sequential(first, other, first), torch.ones(2, 4)), "cpu")

    def saving_s(layer, given):
        timed.append(layer(given))
        return 1.0

    assert layer_precision.savings(site, [first, other], saving_s) == {first: 2, other: 1}
    assert len(timed) == 1


def test_a_share_rescues_a_16_bit_model_that_one_layer_spoils(monkeypatch):
    monkeypatch.setattr(autocast, "time_saved_s", lambda *_: 1.0)
    model, x = spoiled()
    expected = model(x).detach()
    assert error_of(stepped(arm_of(inference(model, x), "autocast")), expected) > 0.2
    arm = arm_of(inference(model, x), {"autocast": {"share": 0.97}})
    assert arm.optimizations[0].plan["steps"][0]["exempt"] == ["0"]
    assert 1e-4 < error_of(stepped(arm), expected) < 0.02
    assert torch.equal(exported(arm, spoiled()[0])(x), stepped(arm))


def test_a_share_above_one_is_refused():
    variants = [{"name": "v", "optimizations": [{"autocast": {"share": 90}}]}]
    with pytest.raises(InputError, match="share"):
        config_from_data({"name": "t", "workload": {}, "variants": variants})
