import random

import pytest

from fusebench.config.loading import config_from_data, load_config
from fusebench.config.presets import presets
from fusebench.config.yaml import parse_yaml
from fusebench.errors import InputError

CLEAN = """\
name: 模型
workload:
  kind: python
  factory: model.py:build
  params: {size: 512, rate: 1e-3, mode: no}
variants:
  - name: chunked
    params: {chunk: 64}
measure: {budget_s: 60, pin_cores: no}
"""


@pytest.fixture
def write(tmp_path):
    folder = tmp_path / "my 模型"
    folder.mkdir()
    (folder / "model.py").write_text("def build(device, size, rate=0, mode='', chunk=0): ...")

    def write(content=CLEAN):
        (folder / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / "job.yaml"

    return write


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid_and_survives_being_stored(name):
    config = load_config(name, check_files=False)
    assert config.name == name
    assert config_from_data(config.model_dump(mode="json"), check_files=False) == config


def test_values_are_read_as_typed_and_paths_from_the_files_folder(write):
    config = load_config(write())
    assert config.workload.params == {"size": 512, "rate": 0.001, "mode": "no"}
    assert config.measure.pin_cores is False
    assert config.workload.factory == f"{write().parent}/model.py:build"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("gbk"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n"),
        f"---\n{CLEAN}profile:\n  # steps: 3\n",
    ],
)
def test_a_config_as_people_save_it_equals_the_clean_one(write, saved):
    assert load_config(write(saved)) == load_config(write())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget_s", "budget", "line 9: measure.budget: unknown key. Did you mean 'budget_s'?"),
        ("variants", "varients", "line 6: varients: unknown key. Did you mean 'variants'?"),
        (
            "kind: python",
            "kind: pyhton",
            "line 3: workload.kind: 'pyhton' is not valid. Did you mean 'python'?",
        ),
        ("60", "-1", "line 9: measure.budget_s: Input should be greater than 0"),
        ("model.py", "modle.py", "does not exist. Did you mean 'model.py'?"),
        (":build", ":biuld", "has no function 'biuld'. Did you mean 'build'?"),
        ("chunk: 64", "chunks: 64", "line 8: variants.0.params.chunks: build() takes no such argument."),
        ("size: 512, ", "", "build() needs 'size'"),
        ("params: {chunk: 64}", "optimizations: [fused_rmsnorm]", "Did you mean 'fused_rms_norm'?"),
        ("params: {chunk: 64}", "optimizations: [{autocast: int8}]", "'int8' is not valid"),
        ("params: {chunk: 64}", "ref: main", "no 'source'"),
        ("chunked", "Baseline", "is taken"),
        ("measure:", "name: again\nmeasure:", "line 9: 'name' is already set on line 1"),
        ("  kind", "\tkind", "line 3: indented with a tab"),
        ("workload:", "workload：", "full-width"),
        ("name: 模型", "name: !!python/name:os.system", "not supported"),
        ("512", "1,000", "line 5: the comma cuts 1,000 in two"),
        ("512", "0,5", "line 5: the comma cuts 0,5 in two"),
        ("512", "[2, 1,024]", "line 5: the comma cuts 1,024 in two"),
        ("name: 模型", "device: gpu", "not a device"),
    ],
)
def test_a_fault_names_its_place_and_its_fix(write, old, new, message):
    with pytest.raises(InputError) as error:
        load_config(write(CLEAN.replace(old, new)))
    assert "job.yaml" in str(error.value)
    assert message in str(error.value)


def test_yaml_is_read_as_json_types_with_text_for_keys():
    text = "a: &a {1: 0x10, on: 1_000, d: 2026-01-02}\nb: {<<: *a, on: [1,200], n: 010, e: 0812e45}\n"
    parsed = parse_yaml(text + "c: {n: 1,000: x}", "")
    shared = {"1": 16, "on": 1000, "d": "2026-01-02"}
    assert parsed.data["a"] == shared
    assert parsed.data["b"] == shared | {"on": [1, 200], "n": 10, "e": 812e45}
    assert parse_yaml("{<<: {a: 1}, <<: {a: 2, b: 2}}", "").data == {"a": 1, "b": 2}
    assert parsed.data["c"] == {"n": 1, "000": "x"}
    assert (parsed.data["b"]["e"].text, parsed.line_of(("b", "on", 1))) == ("0812e45", 2)


def test_an_override_leaves_the_other_end_of_an_alias_alone(write):
    text = CLEAN.replace("{size", "&p {size").replace("{chunk: 64}", "*p")
    config = load_config(write(text), ["variants.chunked.params.size=1"])
    assert (config.workload.params["size"], config.variants[0].params["size"]) == (512, 1)


def test_a_built_in_models_parameters_are_checked_too():
    with pytest.raises(
        InputError, match=r"--set workload\.params\.dpeth: unknown key\. Did you mean 'depth'"
    ):
        load_config("sana-video", ["workload.params.dpeth=3"])
    with pytest.raises(InputError, match="Did you mean 'sana-video'"):
        load_config("sana_video")


def test_an_override_changes_one_value_and_its_paths_start_at_the_working_directory(
    write, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.py").write_text("def build(device, **params): ...")
    changes = [
        "variants.chunked.params.mode=a: b #c",
        "workload.factory=other.py:build",
        "workload.env.V=1.10",
    ]
    config = load_config(write(), changes)
    assert config.variants[0].params == {"chunk": 64, "mode": "a: b #c"}
    assert config.workload.factory == f"{tmp_path}/other.py:build"
    assert config.workload.env == {"V": "1.10"}
    assert config.workload.params["size"] == 512


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 5000,
        "a: &a [*a]",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "#" * 2_000_000,
    ],
    ids=["nesting", "cycle", "aliases", "size"],
)
def test_a_config_past_the_limits_is_refused(write, text):
    with pytest.raises(InputError, match=r"levels deep|larger than"):
        load_config(write(text))


@pytest.mark.parametrize("values", ["[" + "1," * 400_000 + "]", "\n- 1" * 200_000], ids=["flow", "block"])
def test_too_many_values_are_refused_before_they_are_parsed(write, values, monkeypatch):
    monkeypatch.setattr("fusebench.config.yaml.YAML", None)
    with pytest.raises(InputError, match="more than 100,000 values"):
        load_config(write(f"a: {values}"))


def test_commas_within_a_text_are_no_values():
    assert len(parse_yaml("a: '" + "," * 100_001 + "'", "").data["a"]) == 100_001


def test_a_damaged_config_is_loaded_or_refused_but_never_crashes(write):
    rng = random.Random(0)
    refused = 0
    for _ in range(400):
        text = list(CLEAN)
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(
                [*":-[]{}&*!|>'\"#%\n \t\0", "", "null", ".inf", "1e999"]
            )
        try:
            load_config(write("".join(text)))
        except InputError:
            refused += 1
    assert 100 < refused < 400
