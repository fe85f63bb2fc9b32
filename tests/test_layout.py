import ast
import re
import subprocess
import sys
from pathlib import Path

from fusebench.config.jobs import JOBS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "fusebench"


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_importing_the_package_and_its_command_line_loads_neither_prefect_nor_torch():
    loaded = loaded_by("import fusebench.direct; from fusebench.cli.app import build_app; build_app()")
    assert "fusebench.cli.serve" in loaded
    assert not {"prefect", "torch"} & loaded


def test_a_command_loads_no_other_command():
    loaded = loaded_by("from fusebench.cli.app import build_app; build_app('convert')")
    assert "fusebench.cli.convert" in loaded
    assert not {"fusebench.cli.run", "pandas", "scipy"} & loaded


def test_the_worker_imports_nothing_else_of_ours():
    for_the_host = {"kind", "assets", "scores", "judge", "launcher", "export", "saving"}
    builders = [path for path in (SOURCE / "kinds").rglob("*.py") if path.stem not in for_the_host]
    for path in [*(SOURCE / "worker").rglob("*.py"), *builders]:
        depth = len(path.relative_to(SOURCE).parts) - 1
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                to_the_worker = node.level == depth + 1 and node.module.split(".")[0] == "worker"
                assert node.level <= depth or to_the_worker, path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [alias.name for alias in node.names]
                )
                assert not {name.split(".")[0] for name in names} & {"fusebench", "prefect", "pydantic"}, path


def test_the_wheel_lists_every_package_and_kind_of_file():
    project = (ROOT / "pyproject.toml").read_text()
    catalogue = SOURCE / "worker" / "optimizations"
    assert '"fusebench.worker.optimizations" = ["*/*.*"]' in project
    assert '"fusebench.kinds" = ["*/*.*"]' in project
    unlisted = {*catalogue.glob("*/__init__.py"), *SOURCE.glob("kinds/*/__init__.py")}
    for marker in set(SOURCE.rglob("__init__.py")) - unlisted:
        assert f'"{".".join(marker.parent.relative_to(SOURCE.parent).parts)}",' in project
    folders = [SOURCE, ROOT / "configs", ROOT / "deployments"]
    kinds = {path.suffix for folder in folders for path in folder.rglob("*.*") if path.is_file()}
    assert kinds - {".py", ".pyc", ".typed"} <= set(re.findall(r'"\*(\.\w+)"', project))


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_job_has_a_flow_and_reports():
    for name, job in JOBS.items():
        assert job.flow.name == name and job.flow.fn.__annotations__["config"] is job.config
        assert callable(job.report.outcome) and callable(job.report.write_reports)


def test_a_job_that_only_reads_files_loads_no_other_jobs_reports():
    loaded = loaded_by("from fusebench import direct, jobs; jobs.JOBS['accuracy'].report")
    assert {name for name in JOBS if f"fusebench.reports.{name}" in loaded} == {"accuracy"}
