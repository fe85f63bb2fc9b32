"""Each side runs its own revision, however the repository is laid out or installed."""

import hashlib
import json
import shutil
import subprocess
import sys
import venv

import pytest

from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.cli.pull_request import gated_config
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.loading import load_config
from fusebench.measure.worker import SideFault
from tests.sources.repositories import commit, git

PROJECT = {"pyproject.toml": '[project]\nname = "my-lib"\n', ".gitignore": "ignored*\nbuild/\n_version.py\n"}
HEADER = (
    "import json, os, pathlib, subprocess, sys\nrun = lambda *words: int(subprocess.check_output(words))\n"
)


class Project:
    """A repository whose workload returns one number, and an interpreter with nothing installed."""

    def __init__(self, folder):
        self.top = folder / "repo"
        venv.create(folder / "venv", symlinks=True)
        self.site = next(folder.glob("venv/lib/*/site-packages"))
        self.config = {"device": "cpu", "python": str(folder / "venv/bin/python"), "accuracy": {"calls": 1}}

    def write(self, answer, before, after, bench="bench.py", **workload):
        """Commit `before` on main and `after` on a branch. `answer` is the step's expression."""
        workload = {"kind": "python", "factory": f"{bench}:build"} | workload
        if workload["kind"] == "command":
            del workload["factory"]
        factory = f"{HEADER}def build(device, **params):\n    return lambda: {answer}\n"
        job = json.dumps(self.config | {"workload": workload})
        commit(self.top, PROJECT | {"bench.py": factory, "job.yaml": job} | before)
        git(self.top, "checkout", "--quiet", "-b", "change")
        commit(self.top, {bench: factory} | after)

    def install(self, folder, name="my_lib"):
        """Copy a folder's packages, and record them as pip does."""
        shutil.copytree(folder, self.site, dirs_exist_ok=True)
        (self.site / f"{name}-1.dist-info").mkdir()
        rows = [f"{path.relative_to(folder)},," for path in folder.rglob("*") if path.is_file()]
        (self.site / f"{name}-1.dist-info/RECORD").write_text("\n".join(rows))

    def answers(self, config=None):
        config = config or gated_config(str(self.top / "job.yaml"), [], 3, "main")
        bench = open_bench(config, runs.start_run("benchmark", config.name, config, self.top / "speed"))
        with working_files(bench):
            baseline = prepare(bench, UNCHANGED)
            reference = inspect(bench, baseline)
            seen = inspect(bench, prepare(bench, config.variants[0], baseline), reference)
        return [side.calls.first["outputs"]["output"]["samples"][0] for side in (reference, seen)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    return Project(tmp_path)


def imported(name):
    return f"__import__('importlib').import_module('{name}').N"


@pytest.mark.parametrize(
    ("folder", "module", "how"),
    [
        ("src", "mylib", "copy"),
        ("python", "mylib", "editable"),
        ("libs/core/code", "mylib", "copy"),
        ("src", "company.mylib", "copy"),
        ("code", "company.mylib", "finder"),
        ("src", "mylib", "another clone"),
        ("src", "mylib", "not at all"),
    ],
)
def test_a_package_comes_from_the_side_s_revision_also_in_its_children(project, folder, module, how):
    package = f"{folder}/{module.replace('.', '/')}"
    child = f"run(sys.executable, '-c', 'import {module}; print({module}.N)')"
    before = {f"{package}/__init__.py": "from .size import N", f"{package}/size.py": "N = 1"}
    project.write(f"10 * {imported(module)} + {child}", before, {f"{package}/size.py": "N = 2"})
    if how == "copy":
        project.install(project.top / folder)
    elif how == "editable":
        (project.site / "mylib.pth").write_text(str(project.top / folder))
    elif how == "another clone":
        (project.site / "mylib.pth").write_text(
            str(shutil.copytree(project.top, project.site.parent / "x") / folder)
        )
    elif how == "finder":
        (project.site / "mylib.pth").write_text("import finder")
        (project.site / "finder.py").write_text(
            "import sys, importlib.machinery as m\n"
            "class Finder:\n"
            f"    find_spec = lambda name, *_: m.PathFinder.find_spec(name, ['{project.top / folder}'])\n"
            "sys.meta_path.append(Finder)"
        )
    assert project.answers() == [11, 22]


def test_a_library_is_not_hidden_by_a_folder_of_the_same_name(project, tmp_path):
    project.write(
        imported("datasets"), {"src/datasets/__init__.py": "N = 1"}, {"src/datasets/__init__.py": "N = 2"}
    )
    commit(tmp_path / "other", {"lib/datasets/__init__.py": "N = 7"})
    project.install(tmp_path / "other/lib", "datasets")
    assert project.answers() == [7, 7]


def test_the_baseline_sees_no_file_that_the_change_adds(project):
    module = "__import__('importlib.util').util.find_spec('fast')"
    found = f"[os.path.exists('new.json'), os.path.exists('uncommitted'), {module}, open('env/pyvenv.cfg')]"
    project.write(f"sum(map(bool, {found}))", {"src/old.py": ""}, {"src/fast.py": "", "new.json": "1"})
    (project.top / "uncommitted").touch()
    # An interpreter that git does not ignore is still no part of the change.
    (project.top / "env").mkdir()
    (project.top / "env/pyvenv.cfg").touch()
    (project.site / "mylib.pth").write_text(str(project.top / "src"))
    assert project.answers() == [1, 4]


def test_a_data_file_comes_from_the_side_s_revision_by_any_path(project, tmp_path, monkeypatch):
    file = str(project.top / "data/n.json")
    reads = [
        "json.load(open('n.json'))",
        f"int(pathlib.Path({file!r}).read_text())",
        "run('cat', 'n.json')",
        "run('cat', params['path'])",
        "run('sh', '-c', 'cat $FOLDER/n.json')",
    ]
    untracked = "run('cat', 'ignored.bin') * run('cat', params['beside']) * int(open('../../w').read())"
    params = {"path": file, "beside": "../../w"}
    answer = f"{untracked} * int(''.join(map(str, [{', '.join(reads)}])))"
    env = {"FOLDER": str(project.top / "data")}
    project.write(answer, {"data/n.json": "1"}, {"data/n.json": "2"}, params=params, env=env)
    for path in (project.top / "data/ignored.bin", tmp_path / "w"):
        path.write_text("1")
    monkeypatch.chdir(project.top / "data")
    assert project.answers() == [11111, 22222]


def test_a_benchmark_may_be_newer_than_the_baseline_and_a_package_keeps_its_generated_version(project):
    before = {"src/mylib/__init__.py": "from . import _version\nN = 1"}
    after = {"src/mylib/__init__.py": "from . import _version\nN = 2", "harness.py": "N = 10"}
    project.write(f"{imported('harness')} * {imported('mylib')}", before, after, bench="new.py")
    (project.top / "src/mylib/_version.py").touch()
    project.install(project.top / "src")
    (project.top / "src/mylib/_version.py").unlink()
    assert project.answers() == [10, 20]


@pytest.mark.parametrize(
    ("command", "cwd"), [("sh run.sh {output}", "."), ("sh {config}/run.sh {output}", None)]
)
def test_a_command_runs_its_own_script_and_package(project, command, cwd):
    script = f"{project.config['python']} -c 'import mylib; print([%d + mylib.N])' > $1/y.json"
    before, after = ({"run.sh": script % (10 * n), "src/mylib.py": f"N = {n}"} for n in (1, 2))
    project.config["python"] = sys.executable
    project.write("0", before, after, kind="command", command=command, cwd=cwd, output="{output}/y.json")
    project.install(project.top / "src")
    assert project.answers() == [11, 22]


def test_a_patch_reaches_an_installed_package_and_one_that_is_never_read_is_refused(project):
    project.write(imported("mylib"), {"src/mylib.py": "N = 1", "unread.json": "1"}, {"README": ""})
    project.install(project.top / "src")
    (project.top / "ignored.txt").write_text("N = 2")

    def patched(target):
        variants = [{"name": "v", "patches": [{"overlay": "ignored.txt", "target": target}]}]
        return load_config(project.top / "job.yaml", ["source.url=.", f"variants={json.dumps(variants)}"])

    assert project.answers(patched("src/mylib.py")) == [1, 2]
    with pytest.raises(SideFault, match="imports none"):
        project.answers(patched("unread.json"))


def test_submodules_and_large_files_are_those_of_the_revision(project, tmp_path):
    def pointer(number):
        digest = hashlib.sha256(b"%d" % number).hexdigest()
        stored = project.top / ".git/lfs/objects" / digest[:2] / digest[2:4] / digest
        stored.parent.mkdir(parents=True)
        stored.write_text(str(number))
        return {"w.bin": f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize 1\n"}

    git(project.top, "init", "--quiet", "--initial-branch=main")
    commit(project.top / "vendor", {"kernels.py": "N = 1"})
    project.write(f"10 * run('cat', 'w.bin') + {imported('vendor.kernels')}", pointer(1), pointer(2))
    commit(project.top / "vendor", {"kernels.py": "N = 2"})
    commit(project.top, {})
    assert project.answers() == [11, 22]


def test_what_cannot_be_redirected_is_refused_by_name(project):
    project.write(f"run('cat', {str(project.top / 'n.json')!r})", {"n.json": "1"}, {"n.json": "2"})
    with pytest.raises(SideFault, match=f"baseline: It opened {project.top}/n.json of the working tree"):
        project.answers()


def test_a_copy_that_both_sides_read_is_refused_by_name(project, tmp_path):
    project.write(f"int(open({str(tmp_path / 'n.json')!r}).read())", {"n.json": "1"}, {"n.json": "2"})
    shutil.copy(project.top / "n.json", tmp_path)
    with pytest.raises(
        SideFault, match=f"n.json differs between the sides, but both took it from {tmp_path}"
    ):
        project.answers()


@pytest.mark.parametrize(
    ("program", "reason"), [("{config}/build/tool", "not built from its own tool.c"), ("true", "no file")]
)
def test_a_program_that_was_built_elsewhere_does_not_stand_for_both_sides(project, program, reason):
    project.write("0", {"tool.c": "// 1"}, {"tool.c": "// 2"}, kind="command", command=program)
    (project.top / "build").mkdir()
    subprocess.run(["cp", shutil.which("true"), project.top / "build/tool"], check=True)
    with pytest.raises(SideFault, match=reason):
        project.answers()
