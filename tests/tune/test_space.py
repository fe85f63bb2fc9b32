from pathlib import Path

import pytest

from fusebench.config.loading import config_from_data, load_config
from fusebench.errors import InputError
from fusebench.tune.space import choices_of, variant_of
from fusebench.worker.optimizations.traits import catalogue
from tests.benchmark.plain import counted_rounds
from tests.tune.plain import tune_plain

QUALITY = {"quality": {"function": "math:dist", "max": 1}}


def config(tune=None, **more):
    return config_from_data({"flow": "tune", "name": "t", "workload": {}, "tune": tune, **more})


def precisions(config):
    return {choice.precision for choice in choices_of(config, "cpu")[0]}


def test_only_what_is_allowed_is_tried():
    assert precisions(config({"allow": "same_precision"})) == {"same"}
    assert precisions(config()) == {"same", "lower"}
    assert precisions(config({"allow": "lossy"}, accuracy=QUALITY)) == {"same", "lower", "lossy"}


def test_lossy_changes_need_a_quality_gate():
    with pytest.raises(InputError, match=r"tune\.allow: lossy changes are judged by 'accuracy\.quality'"):
        config({"allow": "lossy"})


def test_thread_counts_are_tried_only_if_asked():
    assert not any("threads" in choice.label for choice in choices_of(config(), "cpu")[0])
    assert [choice.label for choice in choices_of(config({"only": [], "threads": [2]}), "cpu")[0]] == [
        "threads (count 2)"
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda", "npu"])
def test_every_choice_is_a_valid_variant_with_a_label_of_its_own(device):
    choices, _ = choices_of(config({"allow": "lossy"}, accuracy=QUALITY), device)
    assert len({choice.label for choice in choices}) == len(choices)
    for choice in choices:
        (one,) = variant_of("v", [choice]).optimizations
        assert device in catalogue()[one.name].get("devices", [device])


def test_a_variant_that_is_in_the_catalogue_is_tried_once():
    choices, _ = choices_of(load_config("sana-video", flow="tune"), "cpu")
    assert sum(choice.optimizations == [{"name": "fused_rms_norm"}] for choice in choices) == 1


def test_a_misspelt_name_and_another_kind_of_job_are_refused():
    with pytest.raises(InputError, match="Did you mean 'torch_compile'"):
        config({"skip": ["torch_compil"]})
    with pytest.raises(InputError, match="tune needs a benchmark's config"):
        load_config("tf-autofuse", flow="tune")


def test_a_benchmark_ignores_the_section():
    assert load_config("sana-video", ["tune.budget_s=30"]).flow == "benchmark"


SERVER = {"kind": "server", "command": "sleep --port {port} --seqs 8", "args": "--eager", "prompts": ["Hi"]}


def test_a_space_gives_one_choice_for_each_value_that_the_baseline_lacks():
    args = {"--seqs": [8, 32, 64], "--graph": [True, False], "--more": [{"mode": 2}]}
    tuned = config({"only": [], "space": {"args": args, "env": {"QUEUE": [2]}}}, workload=SERVER)
    choices = {choice.label: choice for choice in choices_of(tuned, "cpu")[0]}
    assert list(choices) == ["QUEUE=2", "--seqs 64", "--seqs 32", "--graph", """--more '{"mode": 2}'"""]
    assert choices["--seqs 32"].excludes(choices["--seqs 64"])
    assert not choices["--seqs 32"].excludes(choices["--graph"])
    variant = variant_of("v", [choices[label] for label in ("--seqs 32", "--graph", "QUEUE=2")])
    assert (variant.params, variant.env) == ({"args": ["--eager", "--graph", "--seqs", "32"]}, {"QUEUE": "2"})


@pytest.mark.parametrize(
    ("workload", "space", "cause"),
    [
        ({}, {"args": {"--fast": [True]}}, "has no command line"),
        ({}, {"params": {"nonsense": [1]}}, "unknown key"),
        (SERVER, {"args": {"--seqs": 8}}, "give a list"),
        (SERVER, {"args": {"seqs": [8]}}, "with its dashes"),
        (SERVER, {"env": {"A=B": [1]}}, "not a valid environment variable"),
        (SERVER, {"params": {"new_tokens": [1]}}, "same load"),
    ],
)
def test_a_bad_space_is_refused(workload, space, cause):
    with pytest.raises(InputError, match=cause):
        config({"space": space}, workload=workload)


@pytest.mark.slow
def test_a_parameter_from_the_space_is_confirmed_and_is_in_the_recipe(tmp_path):
    workload = {"kind": "python", "factory": f"{Path(__file__).with_name('waiting.py')}:build"}
    tune, measure = (
        {"only": [], "space": {"params": {"step_s": [0.004]}}},
        {"max_processes": 8, "budget_s": 600},
    )
    with counted_rounds():
        run_dir, result = tune_plain(config(tune, workload=workload, device="cpu", measure=measure), tmp_path)
    assert (result.best.params, result.best.command) == ({"step_s": 0.004}, None)
    assert "step_s: 0.004" in (run_dir / "recipe" / "variant.yaml").read_text()
