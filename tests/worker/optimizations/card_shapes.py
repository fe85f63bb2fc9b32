"""Traffic of several shapes, on the real torch_npu."""

import copy

import torch
from torch import nn

from fusebench.config.loading import config_from_data
from fusebench.kinds.objects.saving import tuning_config
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request
from tests.hollow import launched
from tests.worker.optimizations.on_card import DEVICE, card  # noqa: F401
from tests.worker.optimizations.whole_model import arm_of, recipe_of


def test_objects_on_a_card_are_padded_to_buckets_whose_graphs_replay_for_other_shapes(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(DEVICE).eval()
    inputs = [torch.randn(rows, 8).to(DEVICE) for rows in (2, 3, 5, 8, 13, 21)]
    config = config_from_data(tuning_config(model, inputs, tmp_path))
    assert config.device == DEVICE
    params = config.workload.definition.complete(config.workload.params)
    workload = build_workload("objects", Request(DEVICE, params, {}, None, tmp_path))
    options = {"backend": "npugraph_ex", "shapes": "buckets"}
    recipe = recipe_of(arm_of(workload, {"torch_compile": options}, device=DEVICE))
    tuned, unseen = recipe.apply(copy.deepcopy(model)), torch.randn(11, 8).to(DEVICE)
    recipe.warm_up(tuned)
    with torch.no_grad():
        with launched() as names:
            output = tuned(unseen)
        torch.testing.assert_close(output.cpu(), model(unseen).cpu())
    assert names.count("replay") == 1 and "capture" not in names
