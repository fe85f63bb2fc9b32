import pytest

from fusebench.config.loading import config_from_data, load_config
from fusebench.config.presets import presets
from fusebench.errors import InputError
from fusebench.files import plain, to_json
from fusebench.jobs import JOBS
from fusebench.service.deploying.catalog import read_catalog
from fusebench.service.deploying.form import BLANKS, form_of, portable, submitted_config, unused_fields


def preset(name, *overrides):
    return load_config(presets()[name], overrides, check_files=False)


def submit(config, changes=None, overrides=()):
    deployed = portable(config)
    return submitted_config(
        deployed, form_of(deployed).values | (changes or {}), overrides, check_files=False
    )


@pytest.mark.parametrize("name", presets())
def test_an_untouched_form_gives_the_deployed_config(name):
    assert submit(preset(name)) == preset(name)


@pytest.mark.parametrize("name", presets())
def test_the_server_accepts_a_presets_own_values(name):
    from prefect.utilities.schema_tools import validate

    form = form_of(portable(preset(name)))
    assert validate(form.values, form.schema) == []


@pytest.mark.parametrize("flow", JOBS)
def test_every_field_has_a_label_and_a_description(flow):
    fields = form_of({"flow": flow, "name": flow}).schema["properties"]
    assert [key for key, field in fields.items() if not (field["title"] and field.get("description"))] == []
    assert "$ref" not in to_json(fields)


def test_model_device_steps_and_variants_come_first():
    first = list(form_of(portable(preset("sana-video"))).schema["properties"])[:8]
    assert {"device", "workload.model", "workload.params.steps", "variants"} <= set(first)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("workload.params.steps", 5),
        ("workload.params.seed", 3),
        ("measure.threads", 1),
        ("profile.enabled", False),
        ("device", "npu:1"),
        ("variants", [{"name": "control"}]),
    ],
)
def test_one_field_changes_what_set_would(key, value):
    assert submit(preset("sana-video"), {key: value}) == preset("sana-video", f"{key}={to_json(value)}")


def test_a_part_of_a_section_leaves_the_rest_of_it():
    assert submit(preset("sana-video"), {"measure": {"min_turns": 9}}) == preset(
        "sana-video", "measure.min_turns=9"
    )


def test_a_field_that_was_typed_in_and_emptied_stays_unset():
    assert submit(preset("sana-video"), {"python": "", "workload.model": ""}) == preset("sana-video")


def test_set_reaches_what_has_no_field():
    assert submit(preset("sana-video"), overrides=["variants.0.env.A=1"]).variants[0].env == {"A": "1"}


def test_another_kind_of_model_drops_the_old_kinds_parameters():
    workload = submit(preset("sana-video"), {"workload.kind": "hub", "workload.model": "some/model"}).workload
    assert (workload.kind, workload.model) == ("hub", "some/model")
    assert "frames" not in workload.params


def test_another_kind_keeps_what_the_form_still_shows_and_the_run_lists_no_more():
    workload = {"kind": "hub", "model": "some/model", "params": {"dtype": "bf16"}}
    hub = config_from_data(
        {"name": "a", "workload": workload, "variants": [{"name": "c"}]}, check_files=False
    )
    changed = submit(hub, {"workload.kind": "generate"}).workload
    assert (changed.kind, changed.model, changed.params["dtype"]) == ("generate", "some/model", "bf16")
    sana = submit(hub, {"workload.kind": "sana-video"})
    shown = form_of(portable(hub)).values
    assert "workload.model" in unused_fields(shown, sana)
    assert unused_fields(shown, hub) == []


def test_every_form_gives_a_config_with_what_it_shows_unless_it_needs_the_users_files():
    refused = set()
    for deployment in read_catalog():
        try:
            submitted_config(deployment.config, form_of(deployment.config).values, check_files=False)
        except InputError:
            refused.add(deployment.name)
    assert refused == {"analyze", "autofuse", "bisect", "compare"}


def test_one_choice_in_a_configs_form_tunes_it():
    assert "tune" in form_of(portable(preset("two-ranks"))).schema["properties"]["flow"]["enum"]
    tuned = submit(preset("two-ranks"), {"flow": "tune"}, ["tune.budget_s=30"])
    assert (tuned.flow, tuned.tune.budget_s, tuned.workload) == ("tune", 30, preset("two-ranks").workload)


def test_a_users_parameters_survive_whatever_their_keys_and_values():
    for params in ({"a.b": 1, "c": None}, {"shape": [1, None], "off": None, "deep": {"x": {"y": 0.5}}}):
        workload = {"kind": "python", "factory": "module:build", "params": params}
        config = config_from_data(
            {"name": "own", "workload": workload, "variants": [{"name": "c"}]}, check_files=False
        )
        assert submit(config) == config
    changed = submit(config, {"workload.params.deep.x.y": 2}).workload.params
    assert changed == params | {"deep": {"x": {"y": 2}}}


@pytest.mark.parametrize(
    ("flow", "keys"),
    [("compare", {"baseline", "variant"}), ("analyze", {"profile"}), ("benchmark", {"variants"})],
)
def test_a_blank_form_requires_what_its_config_does(flow, keys):
    form = form_of({"flow": flow, "name": flow})
    assert {key for key in form.schema["required"] if form.values[key] in ("", [])} == keys
    assert form.schema[BLANKS].keys() == keys


@pytest.mark.parametrize("flow", JOBS)
def test_any_server_accepts_a_blank_form_whose_values_come_through_set(flow):
    from prefect.utilities.schema_tools import validate

    form = form_of({"flow": flow, "name": flow})
    assert validate(form.values | {"set": ["key=value"]}, form.schema) == []


def test_a_pasted_path_loses_its_line_end(tmp_path):
    values = {"baseline": f"{tmp_path} \n", "variant": f"{tmp_path}\r\n"}
    config = submitted_config({"flow": "compare", "name": "compare"}, values)
    assert config.baseline == config.variant == str(tmp_path)


def test_a_blank_form_names_what_is_missing():
    with pytest.raises(InputError, match="variants: this key is required"):
        submitted_config({"flow": "benchmark", "name": "benchmark"}, {"workload.params.steps": 3})


def test_the_server_gets_no_secret_and_no_path_of_the_installation():
    folder = str(presets()["tf-autofuse-ge"].parent)
    assert folder in to_json(plain(preset("tf-autofuse-ge")))
    assert folder not in to_json(portable(preset("tf-autofuse-ge")))
    assert "typed-secret" not in to_json(portable(preset("sana-video", "workload.env.HF_TOKEN=typed-secret")))


def test_the_form_of_a_training_factory_offers_its_own_parameters():
    fields = form_of(plain(preset("two-ranks"))).values
    assert {key.rpartition(".")[2] for key in fields if key.startswith("workload.params")} == {
        "width",
        "batch",
    }
