"""Real `fusebench serve` processes, and a client that looks at them from outside."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

MODEL = """
import os, subprocess, time
from pathlib import Path

import numpy as np


def build(device, size=8, dtype="fp32", gate="", broken=False):
    if broken:
        raise RuntimeError("this model is broken")
    if gate and not Path(gate, "open").exists():
        # Holds its run up, with a grandchild in a session of its own, until the test opens the gate.
        child = subprocess.Popen(["sleep", "900"], start_new_session=True)
        Path(gate, "writing").write_text(f"{os.getpid()} {child.pid}")
        Path(gate, "writing").rename(Path(gate, "pids"))
        while not Path(gate, "open").exists():
            time.sleep(0.1)
    data = np.arange(size, dtype=np.float32)

    def step():
        time.sleep(0.002)
        return data * 2

    return step
"""
CONFIG = """
device: cpu
workload:
  kind: python
  factory: model.py:build
  params: {size: 8, gate: ""}
variants:
  - name: control
measure: {budget_s: 1, min_effect_pct: 40, max_processes: 3}
profile: {enabled: false}
"""


def write_tiny(folder, name="tiny"):
    (folder / "model.py").write_text(MODEL)
    (folder / f"{name}.yaml").write_text(CONFIG)
    return folder / f"{name}.yaml"


def until(condition, what, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.5)
    return value


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def held_at(gate):
    """The workload and its grandchild, once a run has reached the gate."""
    until((gate / "pids").exists, "a run to reach the gate")
    return [psutil.Process(int(pid)) for pid in (gate / "pids").read_text().split()]


def files_holding(secret, *folders):
    """Also a part of it, as is left of a line that was cut, and inside the errors that Prefect pickles."""
    parts, found = [secret[:12].encode(), secret[-12:].encode()], []
    for path in (path for folder in folders for path in folder.rglob("*") if "ui" not in path.parts):
        with suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            if path.parent.name == "storage":
                data += base64.b64decode(data)
            found += [path] * any(part in data for part in parts)
    return found


def machine(folder, **env):
    """The environment of a machine with a home and devices of its own."""
    folder.mkdir(exist_ok=True)
    return {
        "FUSEBENCH_HOME": str(folder),
        "PREFECT_HOME": str(folder / "prefect"),
        "FUSEBENCH_LOCK_DIR": str(folder / "locks"),
        "PREFECT_WORKER_QUERY_SECONDS": "2",
        "PREFECT_WORKER_HEARTBEAT_SECONDS": "2",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3",
        **env,
    }


class Serve:
    def __init__(self, env, *arguments, cwd=None):
        self.env, self.home = env, Path(env["FUSEBENCH_HOME"])
        self._log = self.home / f"output-{os.urandom(3).hex()}.txt"
        # A command that an earlier test ran in this process may have silenced Prefect's console.
        inherited = {name: value for name, value in os.environ.items() if "PREFECT_LOGGING" not in name}
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "fusebench", "serve", *map(str, arguments)],
                env=inherited | env,
                cwd=cwd or self.home,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text()

    def said(self, pattern):
        def look():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return until(look, pattern)

    @property
    def url(self):
        return self.said(r"Prefect UI: (\S+)")[1]

    def results(self):
        return [json.loads(path.read_text()) for path in sorted(self.home.glob("runs/*/result.json"))]

    def result_of(self, flow_run):
        return next((found for found in self.results() if found.get("flow_run_id") == flow_run["id"]), None)

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
            with suppress(psutil.TimeoutExpired):
                self.process.wait(90)
            with suppress(psutil.NoSuchProcess):
                self.process.kill()


@contextmanager
def serving(env, *arguments, cwd=None):
    serve = Serve(env, *arguments, cwd=cwd)
    try:
        yield serve
    finally:
        serve.stop()
        print(serve.output)


class Api:
    def __init__(self, url, auth=None):
        self.url = url
        self.http = httpx.Client(auth=auth and tuple(auth.split(":")), timeout=120, trust_env=False)

    def call(self, method, path, body=None):
        def answer():
            # Prefect answers 503 while SQLite is locked, and nothing while it restarts.
            with suppress(httpx.TransportError):
                response = self.http.request(method, f"{self.url}/api{path}", json=body)
                return response.status_code != 503 and response

        response = until(answer, path)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def deployment(self, name):
        return self.call("GET", f"/deployments/name/{name}")

    def start(self, name, parameters, env=None):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.call("POST", path, {"parameters": parameters, "job_variables": {"env": env or {}}})

    def runs(self, **criteria):
        return self.call("POST", "/flow_runs/filter", {"flow_runs": criteria})

    def ended(self, flow_run):
        def look():
            now = self.call("GET", f"/flow_runs/{flow_run['id']}")
            return now["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now

        return until(look, f"{flow_run['name']} to end")

    def of_run(self, kind, flow_run):
        """Its artifacts or its logs."""
        return self.call("POST", f"/{kind}/filter", {kind: {"flow_run_id": {"any_": [flow_run["id"]]}}})

    def links(self, flow_run):
        texts = [item["data"] for item in self.of_run("artifacts", flow_run) if item["type"] == "markdown"]
        return sorted(re.findall(r"\]\((http[^)]+)\)", " ".join(texts)))
