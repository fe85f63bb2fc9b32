from types import SimpleNamespace

import pytest

from fusebench.config.loading import config_from_data
from fusebench.tune.survey import survey


@pytest.mark.parametrize(
    ("traffic", "unseen", "other"),
    [(["(1)", "(1)"], [], None), (["(1)", "(2)"], [], "dynamic"), (["(1)", "(3)"], ["(2)"], "buckets")],
)
def test_with_several_shapes_each_compiler_is_also_tried_in_another_form(traffic, unseen, other):
    config = config_from_data(
        {"flow": "tune", "name": "t", "workload": {}, "tune": {"only": ["aot_inductor", "torch_compile"]}}
    )
    calls = SimpleNamespace(traffic=traffic, unseen_shapes=unseen)
    slot = SimpleNamespace(
        bench=SimpleNamespace(device=SimpleNamespace(kind="cpu")),
        reference=SimpleNamespace(calls=calls, side=None, can_profile=False),
        load_s=1,
    )
    shaped = [choice.label for choice in survey(config, slot).choices if "shapes" in choice.optimizations[0]]
    assert shaped == ([f"aot_inductor ({other})", f"torch_compile (frozen, {other})"] if other else [])


def test_where_int8_products_are_slow_only_the_weights_go_to_int8(monkeypatch):
    monkeypatch.setattr("fusebench.tune.survey._product_costs", lambda *asked: dict.fromkeys(asked[2], 9.0))
    settings = {
        "tune": {"only": ["int8_weights"], "allow": "lossy"},
        "accuracy": {"quality": {"function": "math:dist", "max": 1}},
    }
    config = config_from_data({"flow": "tune", "name": "t", "workload": {}} | settings)
    slot = SimpleNamespace(
        bench=SimpleNamespace(device=SimpleNamespace(kind="cpu")),
        reference=SimpleNamespace(calls=SimpleNamespace(traffic=[])),
    )
    found = survey(config, slot)
    assert [choice.label for choice in found.choices] == ["int8_weights (weights_only)"]
    assert "9.0 times as long" in found.skipped[0].reason
