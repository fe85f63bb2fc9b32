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
