import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fusebench.service.settings import configure_prefect

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
CASES = CORPUS.with_name("cases")

# Before anything imports Prefect, which reads its settings once.
_STATE = tempfile.TemporaryDirectory(prefix="fusebench-tests-", ignore_cleanup_errors=True)
os.environ["PREFECT_HOME"] = str(Path(_STATE.name) / "prefect")
os.environ["FUSEBENCH_HOME"] = str(Path(_STATE.name) / "home")
os.environ["FUSEBENCH_LOCK_DIR"] = str(Path(_STATE.name) / "locks")
os.environ.pop("PREFECT_API_URL", None)
# And before torch. On a busy machine its threads spin for each other through thousands of small operations.
os.environ.setdefault("OMP_NUM_THREADS", "1")
configure_prefect()
# A shell starts a background job with SIGINT ignored, and the programs that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The two processes of `make test` end together only if the last files are short ones.
_SLOW_FIRST = [
    "hollow",
    "service",
    "devices",
    "tune",
    "benchmark",
    "test_manual.py",
    "program",
    "reports",
    "bisect",
]
_SLOW_FIRST += ["flows", "doctor", "sources", "autofuse", "worker", "profiles", "measure"]


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(_SLOW_FIRST)}
    items.sort(key=lambda item: places.get(item.nodeid.removeprefix("tests/").partition("/")[0], len(places)))


def require(present, reason):
    """Skip without something that CI must have."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def corpus():
    require(CORPUS.is_dir(), f"the corpus of real profiler files is not at {CORPUS}")
    return CORPUS


@pytest.fixture(scope="session")
def cases():
    require(CASES.is_dir(), f"the cases with known right values are not at {CASES}")
    return CASES


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FUSEBENCH_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def prefect_server():
    """One temporary server. Flows called in this process use it; its URL serves child processes."""
    from prefect.settings import PREFECT_API_URL
    from prefect.testing.utilities import prefect_test_harness

    with prefect_test_harness(server_startup_timeout=300):
        yield PREFECT_API_URL.value()


@pytest.fixture(scope="session")
def cli():
    """Runs the real command line. For a command that runs a flow, pass `server=prefect_server`."""

    def run(*arguments, env=None, cwd=None, server=None, timeout=500):
        extra = {"PREFECT_API_URL": server} if server else {}
        return subprocess.run(
            [sys.executable, "-m", "fusebench", *map(str, arguments)],
            env={**os.environ, **extra, **(env or {})},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run
