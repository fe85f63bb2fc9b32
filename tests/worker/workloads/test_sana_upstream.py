"""The driver on a miniature of Sana's layout. test_sana_upstream_real.py compares it with Sana itself."""

import sys
from importlib.util import find_spec

import imageio.v3 as imageio
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusebench.config.kind import kind_of
from fusebench.kinds.sana_video_upstream import prompts as upstream_prompts
from fusebench.kinds.sana_video_upstream.imports import import_upstream
from fusebench.kinds.sana_video_upstream.model import read_config
from fusebench.worker.errors import WorkloadError
from fusebench.worker.workloads import Request, build_workload
from tests.sources.repositories import mini_sana, tiny_gemma
from tests.worker.optimizations.whole_model import arm_of, calls, error_of

KIND = "sana-video-upstream"
SEEDED = {"checkpoint": None, "text_encoder": None, "steps": 4}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return mini_sana(tmp_path_factory.mktemp("sana") / "tree")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    words = "Describe this well. Prompt: a red kite slow boat dull blur motion score: 30."
    return str(tiny_gemma(tmp_path_factory.mktemp("gemma"), words.split()))


@pytest.fixture
def build(tree, tmp_path):
    def build(workspace=tree, **params):
        complete = kind_of(KIND).complete(SEEDED | params)
        return build_workload(KIND, Request("cpu", complete, {}, workspace, tmp_path / "scratch"))

    return build


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="weights.pth"):
        torch.save(content, tmp_path / name)
        return str(tmp_path / name)

    return saved


def worded(tree, **params):
    upstream, params = import_upstream(tree), kind_of(KIND).complete(params)
    return upstream_prompts.word_prompts(upstream, read_config(upstream, params), params)


@pytest.mark.parametrize(("steps", "cfg_scale"), [(2, 6), (5, 6), (3, 1)])
def test_steps_lead_through_each_sample_to_the_solvers_own_result_and_start_again(build, steps, cfg_scale):
    workload = build(steps=steps, cfg_scale=cfg_scale, samples=2)
    step = workload.new_stepper()
    ends = [step() for _ in range(3 * steps)][steps - 1 :: steps]
    assert torch.equal(torch.cat(ends), workload.final()[[0, 1, 0]])
    assert workload.steps_per_sample == steps


def test_sides_that_take_turns_go_through_the_same_steps_with_one_model_call_each(build):
    workload, calls = build(), []
    workload.module.out.register_forward_hook(lambda *_: calls.append(1))
    one, other = workload.new_stepper(), workload.new_stepper()
    assert all(torch.equal(one(), other()) for _ in range(6))
    assert len(calls) == 12


def test_a_failed_model_call_is_not_hidden_by_the_solvers_second_try(build):
    workload = build()

    def fail_once(*_):
        hook.remove()
        raise MemoryError("the device is full")

    hook = workload.module.out.register_forward_hook(fail_once)
    with pytest.raises(MemoryError, match="the device is full"):
        workload.new_stepper()()


def test_the_seed_draws_every_parameter_whatever_else_the_model_has(build):
    small, deeper = build(depth=1, heads=2).module, build(depth=2, heads=2).module
    assert (len(small.blocks), small.out.in_features) == (1, 16)
    for name, parameter in small.named_parameters():
        assert parameter.std() > 0
        assert torch.equal(parameter, deeper.get_parameter(name))
    assert not torch.equal(build().probe(), build(seed=1).probe())


def test_the_npu_fixes_are_on_unless_switched_off(build):
    fixed, plain = build(), build(npu_fixes=False)
    assert (fixed.module.rope.freqs.dtype, plain.module.rope.freqs.dtype) == (
        torch.complex64,
        torch.complex128,
    )
    expected = plain.probe()
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(fixed.probe(), expected)
        with pytest.raises(RuntimeError, match="view size"):
            plain.probe()


def test_an_installed_triton_is_hidden_from_upstream_and_no_stand_in_is_left(build, tmp_path, monkeypatch):
    build()
    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert build().probe().isfinite().all()
    assert find_spec("triton")
    assert not {"timm.models.layers", "mmcv"} & set(sys.modules)


def test_prompts_get_the_instruction_the_motion_score_and_the_scripts_negative_prompt(tree):
    prompts = worded(tree, samples=5)
    assert prompts.instruction == "Describe this well.\nPrompt: "
    assert prompts.texts == ["a red kite motion score: 30.", "a slow boat motion score: 30."]
    assert prompts.negative == "a dull blur"
    assert worded(tree, prompts="a cat", motion_score=0).texts == ["a cat low motion"]


@pytest.mark.parametrize(("typed", "meant"), [("", ""), ("None", ""), ("{'a': 'b', 'c': 1}", "a: b c: 1")])
def test_a_negative_prompt_is_read_as_upstream_reads_it(tree, typed, meant):
    assert worded(tree, negative_prompt=typed).negative == meant


def test_the_full_size_path_runs_from_files_to_an_mp4_and_encodes_once(
    build, saved, encoder, tmp_path, monkeypatch
):
    trained = build(seed=5).module.state_dict()
    vae = {
        "encoder.conv1.weight": (2, 3, 1, 1, 1),
        "encoder.conv1.bias": 2,
        "decoder.weight": (3, 4, 1, 1, 1),
        "decoder.bias": 3,
    }
    params = {
        "checkpoint": saved({"state_dict": trained | {"pos_embed": torch.zeros(7)}}),
        "vae": saved({name: torch.randn(shape) for name, shape in vae.items()}, "vae.pth"),
        "text_encoder": encoder,
        "samples": 2,
    }
    workload = build(save_video=True, **params)
    torch.testing.assert_close(workload.module.state_dict(), trained, rtol=0, atol=0)
    latents = workload.final()
    names = workload.save_media(latents.numpy(), tmp_path / "media")
    assert [imageio.imread(tmp_path / "media" / name).shape for name in names] == [(9, 32, 48, 3)] * 2

    (stored,) = (tmp_path / "scratch").glob("*.npz")
    masks = upstream_prompts.np.load(stored)["masks"]
    assert masks.tolist() == [[1] * length + [0] * (12 - length) for length in (4, 8, 8)]

    monkeypatch.setattr(upstream_prompts, "_load_encoder", lambda folder: pytest.fail("encoded twice"))
    assert torch.equal(build(**params).final(), latents)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("out.bias"), r"1 key missing: out.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "that the model lacks .*: extra"),
        (lambda state: state.update({"out.bias": torch.ones(3)}), "size mismatch for out.bias"),
        (lambda state: state.update(epoch=3), "holds no tensors by name"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_an_error(build, saved, change, message):
    state = dict(build().module.state_dict())
    change(state)
    with pytest.raises(WorkloadError, match=f"weights.pth.*{message}"):
        build(checkpoint=saved(state))


def test_keys_can_be_ignored_by_name_and_wrappings_are_removed(build, saved):
    seeded = build()
    state = {f"model.{key}": value for key, value in seeded.module.state_dict().items()}
    checkpoint = saved({"generator": state | {"ema.decay": torch.ones(1)}})
    assert torch.equal(build(checkpoint=checkpoint, ignore_keys="ema.*").probe(), seeded.probe())


def test_bad_files_are_named(build, saved, encoder, tmp_path):
    (tmp_path / "pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "i2v.yaml").write_text("task: ltx\n")
    (tmp_path / "typo.yaml").write_text("tsak: t2v\n")
    for params, message in [
        ({"checkpoint": str(tmp_path / "pointer.pth")}, "pointer.pth cannot be read as weights"),
        ({"save_video": True, "vae": saved({"w": torch.ones(1)})}, "weights.pth is not a Wan VAE"),
        ({"text_encoder": str(tmp_path)}, "cannot be loaded as a text encoder"),
        ({"text_encoder": encoder, "text_dim": 8}, "gives 32 values a token; the model takes 8"),
        ({"config": str(tmp_path / "i2v.yaml")}, "task is ltx, and only t2v"),
        ({"config": str(tmp_path / "typo.yaml")}, "(?s)typo.yaml is not a Sana-Video config.*tsak"),
        ({"config": "source:absent.yaml"}, "absent.yaml: there is no such file"),
        ({"workspace": tmp_path}, "This workload needs NVlabs/Sana"),
        ({"workspace": None}, "needs a 'source'"),
    ]:
        with pytest.raises(WorkloadError, match=message):
            build(**params)


@pytest.mark.parametrize(
    "entry", [{"skip_steps": 0.4}, {"step_cache": {"threshold": 0.3, "extrapolate": True}}], ids=str
)
def test_steps_are_reused_within_a_sample_and_never_across_two(build, entry):
    workload = build(steps=10, samples=2)
    expected = workload.final()
    arm = arm_of(workload, entry)
    assert all(calls(arm))
    with arm.active():
        first, second = workload.final(), workload.final()
    assert torch.equal(first, second) and 0 < error_of(first, expected) < 0.2
