"""`fusebench run` with its embedded server, on a machine that is not kind to it."""

import json
import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from fusebench.service.settings import configure_service
from tests.service.live import MODEL, files_holding, held_at, is_gone, machine, until, write_tiny

pytestmark = pytest.mark.slow

CANARY = "canary-Zq81-xW4n7-Lp03-vB6k"
SHORT = "Kp9x2Lm"
# It prints the secret alone, at the end of a line that is cut, and in its error.
LEAKY = f"""{MODEL}

def leaky(device, **params):
    secret = os.environ["PASSED_ON"]
    print(secret, "x" * 20000 + secret, os.environ["MY_PASSWORD"], sep="\\n", flush=True)
    if params.get("broken"):
        raise RuntimeError(f"refused {{secret}} \\x1b[31m {{os.environ['MY_PASSWORD']}}")
    return build(device, **params)
"""


@pytest.fixture(scope="module")
def proxy():
    """Takes connections and answers none, as a company's proxy does for an address on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def company(tmp_path_factory, proxy):
    folder = tmp_path_factory.mktemp("company")
    write_tiny(folder)
    (folder / "model.py").write_text(LEAKY)
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    inherited = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    own = machine(
        folder / "home", HTTP_PROXY=address, HTTPS_PROXY=address, PREFECT_API_URL="", ORDINARY=CANARY
    )
    return folder, inherited | own | {"MY_PASSWORD": SHORT}


@pytest.fixture
def start(company):
    folder, env = company
    started = []

    def run(config, *overrides):
        changes = [part for override in overrides for part in ("--set", override)]
        command = [sys.executable, "-m", "fusebench", "run", config, "--json", *changes]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(psutil.Popen(command, env=env, cwd=folder, **pipes))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            process.kill()
            process.communicate()


def start_leaky(start, gate):
    variants = [
        {"name": "raises", "params": {"broken": True}},
        {"name": "held", "params": {"gate": str(gate)}},
    ]
    changes = ["workload.factory=model.py:leaky", "workload.env.PASSED_ON=${ORDINARY}"]
    return start("tiny.yaml", *changes, f"variants={json.dumps(variants)}")


def kill_server(running):
    for child in running.children(recursive=True):
        if "fusebench.service.hosting.server" in child.cmdline() and not child.children():
            child.kill()


@pytest.mark.long
def test_a_run_gives_its_verdict_behind_a_proxy_and_after_its_server_is_killed(
    start, company, proxy, tmp_path
):
    running = start_leaky(start, tmp_path)
    held_at(tmp_path)
    assert files_holding(CANARY, company[0]) == []
    (port,) = (link.laddr.port for link in running.net_connections() if link.status == psutil.CONN_LISTEN)
    assert httpx.post(f"http://127.0.0.1:{port}/api/flow_runs/filter", trust_env=False).status_code == 401
    kill_server(running)
    (tmp_path / "open").touch()
    printed, log = running.communicate(timeout=150)
    raises, held = json.loads(printed)["comparisons"]
    assert (running.returncode, raises["verdict"], held["accuracy"]) == (1, "failed", "passed")
    assert "refused ***" in raises["reason"]
    assert "was started again" in log
    assert "Traceback" not in log
    assert not any(text in log for text in (CANARY, SHORT, "\x1b"))
    assert files_holding(CANARY, company[0]) == files_holding(SHORT, company[0]) == []
    with pytest.raises(BlockingIOError):
        proxy.accept()


def test_no_secret_is_stored_after_a_kill(start, company, tmp_path):
    running = start_leaky(start, tmp_path)
    held_at(tmp_path)
    family = running.children(recursive=True)
    running.kill()
    running.communicate()
    until(lambda: all(map(is_gone, family)), "every process to end")
    assert files_holding(CANARY, company[0]) == []


def test_no_secret_is_stored_when_a_profiled_command_prints_it_and_fails(start, company):
    command = json.dumps(["sh", "-c", "echo $PASSED_ON; exit 3"])
    running = start("profile", "device=cpu", f"command={command}", "env.PASSED_ON=${ORDINARY}")
    _, log = running.communicate(timeout=300)
    assert (running.returncode, "status 3" in log, "***" in log) == (1, True, True), log
    assert list(company[0].glob("home/prefect/storage/*")), "Prefect no longer pickles a flow's error"
    assert files_holding(CANARY, company[0]) == []


@pytest.mark.long
def test_a_run_gives_its_verdict_soon_when_its_server_cannot_start_again(start, company, tmp_path):
    running = start("tiny.yaml", f"workload.params.gate={tmp_path}")
    held_at(tmp_path)
    database = company[0] / "home/prefect/prefect.db"
    for path in database.parent.glob("prefect.db*"):
        path.unlink()
    database.write_bytes(b"not a database, " * 1000)
    kill_server(running)
    (tmp_path / "open").touch()
    printed, log = running.communicate(timeout=150)
    database.unlink()
    assert (running.returncode, json.loads(printed)["comparisons"][0]["accuracy"]) == (0, "passed"), log
    assert "file is not a database" in log
    assert "Traceback" not in log


def test_a_corrupt_database_is_named_as_the_cause(tmp_path, cli):
    (tmp_path / "prefect.db").write_bytes(b"not a database, " * 1000)
    env = {"PREFECT_HOME": str(tmp_path), "PREFECT_API_URL": ""}
    done = cli("run", write_tiny(tmp_path), env=env, timeout=150)
    assert done.returncode == 1
    assert "file is not a database" in done.stderr
    assert f"{tmp_path} is damaged, move the files prefect.db* away" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_worker_prefetches_no_run(monkeypatch):
    """By the setting, since Prefect up to 3.8.0 takes an argument of 0 for unset."""
    from prefect.settings import Settings

    monkeypatch.setattr(os, "environ", dict(os.environ))
    configure_service()
    assert Settings().worker.prefetch_seconds == 0
