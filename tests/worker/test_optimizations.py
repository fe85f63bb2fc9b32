import pytest
import torch

from fusebench.config.kind import kind_of
from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request, Workload
from tests.accuracy.judging import judge_outputs

CHANGES = """
import torch

def nothing(module):
    pass

def halve_weight(module):
    module[0].weight.data.mul_(0.5)

def wrap(module):
    return lambda x: module(x) + 1

def change_unused(module):
    module[0].spare.weight.data.zero_()

def elsewhere(module):
    return 2
"""


def arm_with(*options, dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)).to(dtype)
    model[0].spare = torch.nn.Linear(2, 2)
    x = torch.randn(4, 8, dtype=dtype)
    step = torch.no_grad()(lambda: model(x))
    return LoadedSide(Workload(lambda: step, step, model), create_backend("cpu"), options)


def calls(arm):
    return [proof["calls_per_step"] for proof in arm.prove()]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_counts_the_products_that_it_lowered_and_returns_fp32(name, dtype):
    arm = arm_with({"name": "autocast", "dtype": name})
    assert calls(arm) == [2]
    with arm.active():
        lowered = arm.step()
    assert lowered.dtype == torch.float32 and lowered.equal(lowered.to(dtype).float())
    assert not arm.step().equal(lowered)


def test_autocast_to_the_models_own_precision_is_not_applied():
    with pytest.raises(NotApplied, match="changed its precision"):
        arm_with({"name": "autocast", "dtype": "bf16"}, dtype=torch.bfloat16).prove()


def test_compile_goes_last_and_each_optimisation_has_its_own_proof():
    arm = arm_with({"name": "torch_compile", "backend": "aot_eager"}, {"name": "fused_rms_norm"})
    expected = arm.step()
    with arm.active():
        torch.testing.assert_close(arm.step(), expected)
    assert [(one["name"], one["calls_per_step"]) for one in arm.prove()] == [
        ("fused_rms_norm", 1),
        ("torch_compile", 1),
    ]


def test_a_compile_that_falls_back_to_eager_is_not_applied():
    arm = arm_with({"name": "torch_compile", "backend": "eager"})
    torch.compiler.set_stance("force_eager")
    try:
        with pytest.raises(NotApplied, match="fell back"):
            arm.prove()
    finally:
        torch.compiler.set_stance("default")


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own_changes.py").write_text(CHANGES)
    return lambda name: arm_with(
        {"name": "python", "function": f"{tmp_path}/own_changes.py:{name}", "params": {}}
    )


def test_a_users_function_is_proved_by_the_modules_that_it_changed(own):
    assert calls(own("halve_weight")) == [1]
    assert calls(own("elsewhere")) == [None]
    torch.testing.assert_close(own("wrap").step(), arm_with().step() + 1)
    with pytest.raises(NotApplied, match="changed no module"):
        own("nothing")
    with pytest.raises(NotApplied, match="no step calls"):
        own("change_unused").prove()


def sana(tmp_path, **params):
    return build_workload(
        "sana-video", Request("cpu", kind_of("sana-video").complete(params), {}, None, tmp_path)
    )


def test_each_side_of_sana_goes_through_the_same_denoising_steps(tmp_path):
    workload = sana(tmp_path, depth=1, height=4, width=4, steps=3)
    one, other = workload.new_stepper(), workload.new_stepper()
    latents = [(one(), other()) for _ in range(4)]
    assert all(torch.equal(*pair) for pair in latents)
    assert torch.equal(latents[2][0], workload.final())
    assert torch.equal(latents[3][0], latents[0][0]), "the next sample starts from the noise again"


def test_at_depth_20_in_bf16_reordered_rounding_passes_and_a_dropped_weight_fails(tmp_path):
    workload = sana(tmp_path, depth=20, dtype="bf16", frames=2, height=8, width=8)
    reference = [workload.probe()]
    arm = LoadedSide(workload, create_backend("cpu"), [{"name": "fused_rms_norm"}])
    assert calls(arm) == [4 * 20 + 1]
    with arm.active():
        rounded = judge_outputs(tmp_path / "fused", reference, [workload.probe()])
    for name in arm.optimizations[0].plan["targets"]:
        workload.module.get_submodule(name).weight.data.fill_(1)
    assert (rounded.status, rounded.precision, rounded.relative_l2 > 1e-3) == ("passed", "bfloat16", True)
    assert judge_outputs(tmp_path / "dropped", reference, [workload.probe()]).status == "failed"


def test_autocast_carries_no_cast_weight_from_one_step_to_the_next():
    layer = torch.nn.Linear(2, 2, bias=False)

    def step():
        output = layer(torch.ones(2, 2))
        layer.weight.data += 1
        return output

    arm = LoadedSide(Workload(lambda: step, step, layer), create_backend("cpu"), [{"name": "autocast"}])
    with arm.active():
        assert (arm.step() < arm.step()).all()


def test_a_step_without_a_module_can_be_autocast_and_compiled():
    x = torch.ones(2, 2)
    options = [{"name": "autocast"}, {"name": "torch_compile", "backend": "eager"}]
    assert calls(
        LoadedSide(Workload(lambda: lambda: x @ x, lambda: x @ x), create_backend("cpu"), options)
    ) == [
        1,
        1,
    ]
