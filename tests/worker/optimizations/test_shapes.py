import copy
import itertools
import warnings

import pytest
import torch
from torch import nn

from fusebench.benchmark.shapes import recompiling
from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.finding.exports import exported
from fusebench.worker.optimizations.finding.site import Site
from fusebench.worker.optimizations.finding.traffic import at_each_form, forms_of
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.recompiling import graphs_compiled
from fusebench.worker.stepping import StepTimer
from fusebench.worker.workloads.base import Workload
from fusebench.worker.workloads.traffic import traffic_inputs
from tests.worker.optimizations.whole_model import arm_of, recipe_of

MIX = [(1, 7), (2, 9), (3, 5), (4, 12), (5, 16), (6, 11), (7, 20), (8, 13), (9, 24)]
ROOT = [["", "forward"]]


class Encoder(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        self.words, self.places, self.masks = nn.Embedding(50, 8), nn.Parameter(torch.randn(40, 8)), masks

    def forward(self, ids, mask):
        x = self.words(ids) + self.places[: ids.shape[1]]
        mask = mask if self.masks else torch.ones_like(mask)
        mean = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return {"tokens": x + mean[:, None], "mean": mean}


def batch(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1:, -2:] = 0
    return torch.randint(50, (rows, length)), mask


def traffic(model, shapes, make=batch, holds_out=False):
    inputs = traffic_inputs([make(*shape) for shape in shapes])
    inputs.planned = inputs.planned if holds_out else inputs.timed
    step = torch.no_grad()(lambda: model(*inputs.now))
    return Workload(lambda: step, step, model.eval(), inputs=inputs)


def is_right(model, plain, shape):
    inputs = batch(*shape)
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs), plain(*inputs))
    return True


def exported_form(workload):
    site, found = Site(workload, "cpu"), []
    forms = forms_of(site, ROOT, "dynamic")
    at_each_form(site, ROOT, forms, lambda form, *call: found.append(exported(*call, form)[1]))
    return found[0]


def test_a_search_sees_about_half_of_many_shapes_with_the_extremes_and_all_of_a_few():
    shapes = [(1, 30), *MIX[1:], (40, 2)]
    inputs = traffic_inputs([batch(*shape) for shape in shapes])
    seen = [shapes[number] for number in inputs.planned]
    assert {(1, 30), (40, 2)} <= set(seen) and len(inputs.unseen_shapes) >= 3
    few = traffic_inputs([batch(*shape) for shape in [(4, 8)] * 6 + [(3, 8)]])
    assert (few.planned, few.unseen_shapes) == ([0, 2, 4, 6], [])


def test_a_shapes_name_shows_nothing_of_the_input():
    assert traffic_inputs(["secret", ["a", "secret"], {"x": torch.ones(2, 3)}, 5]).shapes == [
        "6 characters",
        "2 texts of up to 6 characters",
        "(2, 3)",
        "no shape",
    ]


def test_a_few_recurring_shapes_are_static_and_others_are_one_dynamic_form():
    few = forms_of(Site(traffic(Encoder(), [(4, 8), (4, 8), (3, 8)]), "cpu"), ROOT)
    assert [form["shapes"] for form in few] == [[[4, 8]] * 2, [[3, 8]] * 2]
    sample = Site(traffic(Encoder(), [(4, length) for length in range(5, 10)], holds_out=True), "cpu")
    (form,) = forms_of(sample, ROOT)
    assert (form["shapes"], form["seen"]) == ([["d0", "d1"]] * 2, {"d0": [4, 4], "d1": [5, 9]})
    with pytest.raises(NotApplied, match="do not recur"):
        forms_of(sample, ROOT, "static")


def test_an_export_serves_sizes_up_to_the_models_own_limit():
    assert exported_form(traffic(Encoder(), MIX))["ranges"] == {"d0": [1, 72], "d1": [1, 40]}


def test_an_export_does_not_serve_a_size_of_one_where_the_model_then_computes_otherwise():
    class Squeezing(nn.Module):
        def forward(self, x):
            return x.sin().squeeze()

    form = exported_form(traffic(Squeezing(), [(2, 3), (5, 3)], lambda *shape: (torch.randn(shape),)))
    assert form["ranges"]["d0"][0] == 2


@pytest.mark.parametrize(("shapes", "compilations"), [("dynamic", 2), ("buckets", 4), ("static", 3)])
def test_after_warm_up_nothing_compiles_and_every_shape_is_right(shapes, compilations):
    torch.compiler.reset()
    plain, tuned = Encoder(), MIX[:3] if shapes == "static" else MIX
    model = copy.deepcopy(plain)
    arm = arm_of(
        traffic(copy.deepcopy(plain), tuned), {"torch_compile": {"backend": "eager", "shapes": shapes}}
    )
    recipe, before = recipe_of(arm), graphs_compiled()
    recipe.warm_up(recipe.apply(model))
    assert graphs_compiled() - before == compilations
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(
            is_right(model, plain, shape) for shape in tuned + [(6, 6), (1, 19)] * (shapes != "static")
        )
    with pytest.warns(UserWarning, match="built for other inputs"):
        assert is_right(model, plain, (30, 1))
    assert graphs_compiled() - before == compilations


def test_a_recipe_for_one_shape_does_not_stall_on_another_and_says_when_it_must_compile():
    torch.compiler.reset()
    plain = Encoder()
    model = copy.deepcopy(plain)
    recipe = recipe_of(
        arm_of(traffic(copy.deepcopy(plain), [(2, 9)]), {"torch_compile": {"backend": "eager"}})
    )
    recipe.warm_up(recipe.apply(model))
    before = graphs_compiled()
    with pytest.warns(UserWarning, match="built for other inputs"):
        assert is_right(model, plain, (3, 11)) and graphs_compiled() == before
    ids, mask = batch(2, 9)
    with pytest.warns(UserWarning, match="compiles again"), torch.no_grad():
        model(ids, mask.float())


def test_warm_up_covers_the_callers_modes_and_the_layout_of_its_inputs():
    torch.compiler.reset()

    class Network(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).relu()

    def run(model):
        with torch.inference_mode(), torch.autocast("cpu"):
            return model(x)

    model, x = Network(3, 3, 1), torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    workload = Workload(lambda: lambda: run(model), lambda: run(model), model)
    recipe, expected = recipe_of(arm_of(workload, {"torch_compile": {"backend": "eager"}})), run(model)
    recipe.warm_up(tuned := recipe.apply(copy.deepcopy(model)))
    before = graphs_compiled()
    assert run(tuned).equal(expected) and graphs_compiled() == before


def test_compiling_again_during_the_timing_is_counted_and_named():
    lengths = itertools.count(2)
    total = torch.compile(lambda x: x.sum(), backend="eager", dynamic=False)
    workload = Workload(lambda: lambda: total(torch.ones(next(lengths))), lambda: None)
    timer = StepTimer(arm_of(workload), watched=False)
    timer.turn(1, 1)
    timer.recompilations.clear()
    timer.turn(1, 2), timer.turn(1, 3)
    said = recompiling("v", timer.recompilations)
    assert said.startswith("v compiled again during the timing, in 2 turns") and "size mismatch" in said


def test_buckets_are_refused_where_padding_changes_the_output():
    with pytest.raises(NotApplied, match="padding axis 1 of its input"):
        arm_of(
            traffic(Encoder(masks=False), MIX), {"torch_compile": {"backend": "eager", "shapes": "buckets"}}
        )


@pytest.mark.slow
def test_one_package_of_aot_inductor_serves_shapes_that_it_never_saw(tmp_path):
    plain = Encoder().eval()
    workload, model = traffic(copy.deepcopy(plain), MIX, holds_out=True), copy.deepcopy(plain)
    arm = LoadedSide(workload, create_backend("cpu"), [{"name": "aot_inductor"}], PlanStore(tmp_path, {}))
    assert arm.prove()[0]["calls_per_step"] == len(MIX) and len(list(tmp_path.rglob("*.pt2"))) == 1
    recipe = recipe_of(arm)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        recipe.warm_up(recipe.apply(model))
        assert all(is_right(model, plain, shape) for shape in [*MIX, (1, 1), (64, 40)])
    with pytest.warns(UserWarning, match="built for other inputs"):
        assert is_right(model, plain, (73, 5))
