import itertools
import random

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.skip_padding.grouping import grouped
from fusebench.worker.workloads.base import Inputs, Workload
from tests.worker.optimizations.whole_model import arm_of, calls, error_of, exported, recipe_of

ENTRY = {"skip_padding": {"call_tokens": 1}}


class Encoder(nn.Module):
    def __init__(self, then=lambda hidden: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.then, self.seen = nn.Embedding(50, 16), nn.Linear(16, 16), then, []

    def forward(self, ids, attention_mask, scale=1.0):
        self.seen.append(tuple(ids.shape))
        hidden = self.embed(ids)
        scores = (hidden @ hidden.mT).masked_fill(attention_mask[:, None] == 0, -1e9)
        hidden = self.then(self.mix(scores.softmax(-1) @ hidden) * scale)
        return {"tokens": hidden, "first": hidden[:, 0], "cache": None}


def batch(*lengths, device="cpu"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1, 50, mask.shape, generator=torch.Generator().manual_seed(0)) * mask
    return {"ids": ids.to(device), "attention_mask": mask.to(device)}


def pooled(output, mask):
    return (output["tokens"] * mask[..., None]).sum(1) + output["first"]


def workload(model, inputs, read=pooled):
    step = torch.no_grad()(lambda: read(model(**inputs), inputs["attention_mask"]))
    return Workload(lambda: step, step, model.eval())


@pytest.fixture(scope="module")
def tuned():
    arm = arm_of(workload(Encoder(), batch(30, 3, 4, 17)), ENTRY)
    assert calls(arm) == [1]
    return exported(arm, Encoder().eval())


@pytest.mark.parametrize(("entry", "count"), [(ENTRY, 0), ("half_weights", 1)])
def test_warming_up_on_a_cpu_makes_each_call_once_or_not_at_all(entry, count):
    recipe, model = recipe_of(arm_of(workload(Encoder(), batch(30, 3, 4, 17)), entry)), Encoder().eval()
    recipe.warm_up(recipe.apply(model))
    assert len(model.seen) == count


@torch.no_grad()
def test_rows_run_in_groups_and_padded_positions_are_zero(tuned):
    inputs = batch(2, 21, 7, 4, 21)
    tuned.seen.clear()
    actual, expected, mask = tuned(**inputs), Encoder()(**inputs), inputs["attention_mask"]
    assert sorted(tuned.seen) == [(1, 8), (2, 4), (2, 21)]
    assert error_of(actual["tokens"], expected["tokens"] * mask[..., None]) < 1e-6
    assert error_of(actual["first"], expected["first"]) < 1e-6 and actual["cache"] is None


@pytest.mark.parametrize(
    "change",
    [
        lambda inputs: {key: value.flip(1) for key, value in inputs.items()},
        lambda inputs: inputs | {"attention_mask": inputs["attention_mask"] * torch.tensor([[1], [0], [1]])},
        lambda inputs: inputs | {"attention_mask": inputs["attention_mask"] * 2},
        lambda inputs: inputs | {"attention_mask": inputs["attention_mask"][:1]},
        lambda inputs: inputs | {"scale": 2.0},
    ],
    ids=["left padding", "an empty row", "no mask of ones", "a mask for all rows", "another argument"],
)
@torch.no_grad()
def test_a_call_of_another_form_runs_whole(tuned, change):
    inputs = change(batch(3, 20, 9))
    assert tuned(**inputs)["tokens"].equal(Encoder()(**inputs)["tokens"])


@pytest.mark.parametrize(
    ("then", "read", "lengths", "reason"),
    [
        (lambda hidden: hidden - hidden.mean(0), pooled, (9, 2), "depends on the other rows"),
        (lambda hidden: hidden - hidden.mean(1, keepdim=True), pooled, (9, 2), "or on the padding"),
        (lambda hidden: hidden.view(2, 9, 16), pooled, (9, 2), "fails on a part of the batch"),
        (torch.tanh, lambda output, mask: output["tokens"].mean(1), (9, 2), "reads or returns its padded"),
        (torch.tanh, lambda output, mask: output, (9, 2), "reads or returns its padded"),
        (torch.tanh, pooled, (9, 9), "no call takes the mask"),
    ],
)
def test_it_is_refused_where_padding_matters(then, read, lengths, reason):
    with pytest.raises(NotApplied, match=reason):
        arm_of(workload(Encoder(then), batch(*lengths), read), ENTRY)


def test_it_is_refused_if_only_a_later_input_has_padding_that_is_read():
    model = Encoder().eval()
    inputs = Inputs([batch(9), batch(9, 2)], shapes=["1x9", "2x9"], planned=[0, 1])
    step = torch.no_grad()(lambda: model(**inputs.now)["tokens"])
    with pytest.raises(NotApplied, match="reads or returns its padded"):
        arm_of(Workload(lambda: step, step, model, inputs=inputs), ENTRY)


def test_it_keeps_to_the_layers_that_are_named():
    pair, inputs = nn.ModuleDict({"query": Encoder(), "text": Encoder()}).eval(), batch(30, 3)
    step = torch.no_grad()(lambda: [encoder(**inputs)["first"] for encoder in pair.values()])
    arm = arm_of(Workload(lambda: step, step, pair))
    assert arm.find({"name": "skip_padding"})["targets"] == ["query", "text"]
    assert arm.find({"name": "skip_padding", "layers": ["text"]})["targets"] == ["text"]


def test_the_cost_of_a_call_is_measured_by_default():
    arm = arm_of(workload(Encoder(), batch(30, 3)), "skip_padding")
    assert arm.optimizations[0].plan["steps"][0]["call_tokens"] >= 1 and calls(arm) == [1]


def test_no_grouping_costs_less_than_the_chosen_one():
    draw = random.Random(0)
    for _ in range(60):
        lengths, call_tokens = (
            [4 * draw.randint(1, 12) for _ in range(draw.randint(1, 5))],
            draw.randint(1, 60),
        )
        groups = grouped(lengths, 48, call_tokens)
        assert sorted(row for rows, _ in groups for row in rows) == list(range(len(lengths)))
        assert all(lengths[row] <= width for rows, width in groups for row in rows)
        costs = []
        for labels in itertools.product(range(len(lengths)), repeat=len(lengths)):
            parts = [
                [n for n, own in zip(lengths, labels, strict=True) if own == label] for label in set(labels)
            ]
            costs.append(sum(call_tokens + len(part) * max(part) for part in parts))
        assert sum(call_tokens + len(rows) * width for rows, width in groups) == min(costs)
