import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.devices.cann_packages import CANN_PACKAGES
from fusebench.doctor import room
from fusebench.doctor.survey import survey
from fusebench.doctor.views import doctor_document
from fusebench.errors import InputError
from fusebench.sources.cache import entry_folder
from tests import standins
from tests.devices import tables


def by_name(items):
    return {item["name"]: item for item in items}


def test_a_host_without_accelerators_is_told_what_each_preset_needs():
    findings = survey()
    found = by_name(findings["presets"])
    assert ([device["name"] for device in findings["devices"]], findings["pairing"]) == (["cpu"], None)
    assert set(found) == set(presets())
    assert found["sana-video"] == {"name": "sana-video", "can_run": True, "device": "cpu", "needs": []}
    assert (found["sana-video-upstream"]["can_run"], found["sana-video-upstream"]["needs"][0]) == (
        False,
        "an Ascend NPU",
    )
    assert found["accuracy"]["needs"] == ["your own reference and actual (--set reference=...)"]
    assert "CANN's msprof" in found["tf-autofuse-ge"]["needs"]


def test_another_interpreter_is_judged_by_its_own_packages(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    findings = survey(str(bare))
    assert findings["packages"]["torch"] is None
    assert by_name(findings["presets"])["tf-autofuse"]["needs"] == [
        "tensorflow (pip install '.[tf]' in fusebench's source folder)"
    ]
    assert not by_name(findings["presets"])["sana-video-suite"]["can_run"]
    with pytest.raises(InputError, match="not a working Python"):
        survey("/bin/false")


def test_doctor_imports_neither_prefect_nor_torch_and_prints_its_tables():
    code = (
        "import atexit, sys; from fusebench.cli import main;"
        "atexit.register(lambda: print({'torch', 'prefect'} & set(sys.modules))); main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, "doctor"], text=True)
    assert "sana-video-upstream" in printed
    assert printed.endswith("set()\n")


def needs_of(findings, preset):
    return " ".join(by_name(findings["presets"])[preset]["needs"])


@pytest.fixture
def quick_host(tmp_path, corpus, export, monkeypatch):
    """Surveys an Ascend host with these packages, on which torch is taken to load."""

    def surveyed(release, **versions):
        export(standins.ascend_machine(tmp_path, corpus, release))
        standins.installed(tmp_path / "site", **versions)
        monkeypatch.setattr("fusebench.doctor.survey.why_unusable", lambda *_: None)
        return survey()

    return surveyed


@pytest.mark.parametrize(
    ("release", "versions", "need"),
    [
        ("8.5.0", {"numpy": "1.26.4", "decorator": None, "scipy": None}, "pip install decorator scipy"),
        ("8.2.RC1", {"numpy": "2.1.0"}, "pip install 'numpy<2'"),
    ],
)
def test_what_would_fail_at_the_first_convolution_is_found_before_the_download(
    quick_host, release, versions, need
):
    findings = quick_host(release, **versions)
    assert need in needs_of(findings, "sana-video-upstream") and need in findings["problems"][0]


def test_a_pair_that_cannot_work_stops_the_presets_for_an_npu(quick_host):
    findings = quick_host("8.5.0", numpy="1.26.4", torch="2.8.0", torch_npu="2.9.0")
    assert "a torch that can use npu:0" in needs_of(findings, "sana-video-upstream")
    assert "pip install torch==2.8.0 torch_npu==2.8.0.post2" in findings["problems"][0]


def test_numpy_2_beside_a_newer_cann_is_only_a_warning(quick_host):
    findings = quick_host("9.0.0", numpy="2.1.2")
    assert "NumPy" not in needs_of(findings, "sana-video-upstream") and not findings["problems"]
    assert "NumPy is 2.1.2" in doctor_document(findings).sections[-1].blocks[0].text


@pytest.mark.parametrize(
    ("memory", "need"),
    [
        ("3100 / 32768", ""),
        ("100 / 21527", "a device with 32 GB"),
        ("30000 / 32768", "10.5 GB of free memory"),
    ],
)
def test_the_devices_memory_is_held_against_each_preset(tmp_path, quick_host, monkeypatch, memory, need):
    monkeypatch.setattr(room, "free_gb", lambda _: 100)
    quick_host("9.2.0")
    (tmp_path / "info.txt").write_text(tables.a2().replace("3100 / 32768", memory))
    findings = survey()
    assert need in needs_of(findings, "sana-video-upstream")
    assert bool(need) == bool(needs_of(findings, "sana-video-upstream"))
    assert not needs_of(findings, "sana-video")


def test_the_disk_must_hold_what_is_still_to_be_fetched(monkeypatch, tmp_path):
    monkeypatch.setattr(room, "free_gb", lambda _: 10)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path)
    settings = load_config("sana-video-upstream").model_dump(mode="json")
    assert next(room.missing_resources(settings, None)).startswith("14.5 GB of disk")
    (folder := entry_folder("hub", "Efficient-Large-Model/SANA-Video_2B_480p")).mkdir(parents=True)
    with (folder / "sparse.pth").open("wb") as file:
        file.truncate(8_250_000_000)
    assert not list(room.missing_resources(settings, None))


def test_the_size_of_everything_that_a_preset_fetches_is_known():
    for name in presets():
        workload = load_config(name, check_files=False).model_dump(mode="json").get("workload", {})
        named = [*re.findall(r"hf://([\w.-]+/[\w.-]+)", json.dumps(workload)), workload.get("model")]
        assert set(filter(None, named)) <= set(room._WEIGHTS), name


def test_the_npu_extra_installs_what_the_doctor_asks_for():
    extra = re.search(
        r"^npu = \[(.*?)^\]", (Path(__file__).parents[2] / "pyproject.toml").read_text(), re.S | re.M
    )
    assert set(CANN_PACKAGES) <= set(re.findall(r'"([\w-]+)', extra[1].lower()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--self-test", "--device", "npu:99"], "device npu:99:"), (["--device", "cpu"], "Add --self-test")],
)
def test_bad_options_exit_2_with_one_message(cli, arguments, message):
    finished = cli("doctor", *arguments)
    assert (finished.returncode, message in finished.stderr, "Traceback" in finished.stderr) == (
        2,
        True,
        False,
    )
