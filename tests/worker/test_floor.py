import pytest
import torch
from torch import nn
from torch.nn import functional

from fusebench.reports.floor import sentence, table
from fusebench.result import Best, Floor, TuneResult
from fusebench.worker import floor
from tests.worker.optimizations.whole_model import arm_of, inference


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_products_are_counted_with_the_weights_that_they_read(mode):
    model = nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Linear(16, 32), nn.Embedding(1000, 16)])

    @mode()
    def step():
        model[0](torch.ones(2, 3, 6, 6))
        hidden = model[1](model[2](torch.ones(2, 5).long())).view(2, 4, 5, 8)
        functional.scaled_dot_product_attention(hidden, hidden, hidden)
        functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)

    attention = 2 * 2 * (2 * 4 * 5 * 5) * 8
    assert [(product.operations, product.weights) for product in floor.products_in(step, model)] == [
        (2 * (2 * 8 * 4 * 4) * 27, 8 * 27),
        (2 * 10 * 16 * 32, 16 * 32),
        (attention, 0),
        (attention / 2, 0),
    ]


def test_each_product_is_bound_by_its_arithmetic_or_by_its_weights(monkeypatch):
    class Twice(nn.Linear):
        def forward(self, x):
            return super().forward(x), super().forward(x[:1])

    monkeypatch.setattr(floor, "_matrix_rate", lambda side, precision: 1e6)
    monkeypatch.setattr(floor, "_bandwidth", lambda side, size: 1e5)
    found = floor.floor_of(arm_of(inference(Twice(10, 10), torch.ones(1000, 10))))
    assert found["precisions"]["float32"]["step_s"] == pytest.approx(200_000 / 1e6 + 400 / 1e5)
    assert found["precisions"]["int8"]["step_s"] == pytest.approx(200_000 / 1e6 + 100 / 1e5)
    assert floor.floor_of(arm_of(inference(nn.ReLU(), torch.ones(3)))) is None


def test_every_kernel_that_the_rates_come_from_runs():
    for precision in ("float32", "int8"):
        assert [multiply().shape for multiply in floor._kernels("cpu", precision, 64)] == [(64, 64)] * 2


@pytest.mark.parametrize(
    ("recipe_s", "entry", "said"),
    [
        (None, None, "The baseline takes 5.0 times that. It reads weights at 4.0 of 20.0 GB/s."),
        (0.006, "int8_weights", "5.00 ms for the baseline's products. The recipe takes 1.2 times that."),
        (0.010, "skip_padding", "The recipe is quicker, so it leaves out some of their work."),
        (0.010, "threads", None),
    ],
)
def test_the_report_compares_with_the_floor_of_the_recipes_precision(recipe_s, entry, said):
    rates = {"operations_per_s": 1e11, "bytes_per_s": 2e10}
    precisions = {
        "float32": rates | {"weight_bytes": 4, "step_s": 0.02},
        "int8": rates | {"weight_bytes": 1, "step_s": 0.005},
    }
    work = {"operations": 2e8, "weights_read": 1e8, "baseline_s": 0.1, "baseline_precision": "float32"}
    best = entry and Best.model_construct(optimizations=[{"name": entry}], variant_latency_s=recipe_s)
    result = TuneResult.model_construct(floor=Floor(precisions=precisions, **work), best=best)
    assert [said in block.text for block in sentence(result)] == [True] * bool(said)
    assert table(result)[0].rows[1] == ["int8", 100, 20, 5]
