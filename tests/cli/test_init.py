import json
from pathlib import Path

import jsonschema
import pytest

from fusebench.cli.init import init
from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.config.schema import benchmark_schema
from fusebench.config.yaml import parse_yaml
from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request


def test_the_example_runs_as_written_and_with_every_variant_switched_on(tmp_path, cli):
    assert cli("init", tmp_path).returncode == 0
    path = tmp_path / "fusebench.yaml"
    path.write_text(path.read_text().replace("\n  # ", "\n  "))
    config = load_config(path)
    assert len(config.variants) == 5
    schema = json.loads((tmp_path / "fusebench.schema.json").read_text())
    jsonschema.validate(parse_yaml(path.read_text(), "").data, schema)
    request = Request("cpu", config.workload.params, {"factory": config.workload.factory}, None, tmp_path)
    arm = LoadedSide(build_workload("python", request), create_backend("cpu"), [{"name": "fused_rms_norm"}])
    assert arm.prove()[0]["calls_per_step"] == 4


def test_nothing_is_overwritten(tmp_path, cli):
    (tmp_path / "model.py").write_text("mine")
    assert cli("init", cwd=tmp_path).returncode == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_published_schema_is_current_and_admits_the_presets():
    schema = json.loads((Path(__file__).parents[2] / "docs" / "fusebench.schema.json").read_text())
    assert schema["properties"].keys() == benchmark_schema()["properties"].keys()
    for name, model in benchmark_schema()["$defs"].items():
        assert schema["$defs"][name]["properties"].keys() == model["properties"].keys()
    for path in presets().values():
        data = parse_yaml(path.read_text(), "").data
        if data.get("flow", "benchmark") == "benchmark":
            jsonschema.validate(data, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"workload": {}, "variants": [{"name": "a", "optimizations": ["fused"]}]}, schema)


def test_the_shell_completes_presets(cli):
    env = {"_FUSEBENCH_COMPLETE": "complete_bash", "COMP_WORDS": "fusebench run flan", "COMP_CWORD": "2"}
    assert cli(env=env).stdout.split() == ["flan-t5-small"]


@pytest.mark.parametrize("name", ["generate", "train", "pipeline", "two-ranks"])
def test_a_preset_is_copied_with_its_own_files(tmp_path, name):
    init(tmp_path, preset=name)
    copy, preset = load_config(tmp_path / "fusebench.yaml"), load_config(name)
    assert copy.variants == preset.variants
    assert (copy.workload.factory or str(tmp_path)).startswith(str(tmp_path))
