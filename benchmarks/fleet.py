"""Does a fleet finish a suite although one worker is killed and the other is cut off for a minute?

A head with PostgreSQL and two workers each get a network namespace, joined only to one another.
It needs root, iproute2, nftables and PostgreSQL's server, and takes about three minutes.
"""

import argparse
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HEAD = "192.0.2.1"
NOBODY = 65534
MODEL = """
import os, time
from pathlib import Path


def build(device, gate=""):
    if gate:
        Path(os.environ["FUSEBENCH_HOME"], "at-gate").touch()
    while gate and not Path(gate).exists():
        time.sleep(0.2)

    def step():
        time.sleep(0.002)
        return 1.0

    return step
"""
BENCHMARK = {
    "device": "cpu",
    "workload": {"kind": "python", "factory": "model.py:build"},
    "variants": [{"name": "control"}],
    "measure": {"budget_s": 1, "min_effect_pct": 40, "max_processes": 3},
    "profile": {"enabled": False},
}
CUT_OFF = """table inet cut {
    chain arriving { type filter hook input priority 0; iif != lo drop; }
}"""
STATUS_OF = "import sys, httpx; print(httpx.get(sys.argv[1]).status_code)"


@dataclass
class Machine:
    namespace: str
    home: Path
    env: dict[str, str]

    def _options(self, command: tuple[object, ...]) -> dict[str, Any]:
        inherited = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        homes = {"FUSEBENCH_HOME": "", "PREFECT_HOME": "prefect", "FUSEBENCH_LOCK_DIR": "locks"}
        env = inherited | {name: str(self.home / folder) for name, folder in homes.items()} | self.env
        arguments = ["ip", "netns", "exec", self.namespace, *map(str, command)]
        return {"args": arguments, "env": env, "cwd": self.home.parent, "text": True}

    def run(self, *command: object, stdin: str = "") -> str:
        return str(subprocess.check_output(**self._options(command), input=stdin, timeout=300))

    def serve(self, stack: ExitStack, *arguments: str) -> "subprocess.Popen[str]":
        log = stack.enter_context((self.home / "serve.txt").open("w"))
        command = (sys.executable, "-m", "fusebench", "serve", *arguments)
        process = stack.enter_context(subprocess.Popen(**self._options(command), stdout=log, stderr=log))
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process

    def results(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in self.home.glob("runs/*/result.json")]


def until(what: str, condition: Callable[[], object], timeout_s: float = 600) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"This did not happen: {what}")
        time.sleep(1)
    print(time.strftime("%H:%M:%S"), what, flush=True)


def connected_machines(stack: ExitStack, folder: Path, env: dict[str, str]) -> list[Machine]:
    machines = [Machine(f"fusebench-{os.getpid()}-{name}", folder / name, env) for name in ("head", "a", "b")]
    for machine in machines:
        machine.home.mkdir()
        subprocess.run(["ip", "netns", "add", machine.namespace], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", machine.namespace])
        machine.run("ip", "link", "set", "lo", "up")
    head, *workers = machines
    head.run("ip", "link", "add", "lan", "up", "type", "bridge")
    head.run("ip", "address", "add", f"{HEAD}/24", "dev", "lan")
    for number, worker in enumerate(workers, 2):
        port = f"port{number}"
        head.run("ip", "link", "add", port, "type", "veth", "peer", "lan", "netns", worker.namespace)
        head.run("ip", "link", "set", port, "master", "lan", "up")
        worker.run("ip", "address", "add", f"192.0.2.{number}/24", "dev", "lan")
        worker.run("ip", "link", "set", "lan", "up")
    return machines


def start_postgres(stack: ExitStack, head: Machine, password: str) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusebench-postgres-")))
    (folder / "password").write_text(password)
    os.chown(folder, NOBODY, NOBODY)
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))

    def run(program: str, *arguments: object) -> None:
        as_nobody = (
            "setpriv",
            f"--reuid={NOBODY}",
            f"--regid={NOBODY}",
            "--clear-groups",
            "env",
            "-C",
            folder,
        )
        head.run(*as_nobody, programs / program, "-D", "data", *arguments)

    run("initdb", "-U", "fusebench", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync")
    with (folder / "data" / "pg_hba.conf").open("a") as rules:
        rules.write("host all fusebench 192.0.2.0/24 scram-sha-256\n")
    run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-h {HEAD} -k {folder}")
    stack.callback(run, "pg_ctl", "stop", "-m", "immediate")


def write_suite(folder: Path) -> None:
    held = [{"name": name, "params": {"gate": str(folder / "open")}} for name in ("first", "second")]
    suite = {"flow": "suite", "models": ["tiny.yaml"], "sizes": [*held, {"name": "third"}]}
    (folder / "model.py").write_text(MODEL)
    (folder / "tiny.yaml").write_text(json.dumps(BENCHMARK))
    (folder / "nightly.yaml").write_text(json.dumps(suite))


def run_fleet(stack: ExitStack, folder: Path, cut_s: float) -> dict[str, bool]:
    login, password = secrets.token_hex(12), secrets.token_hex(12)
    database = f"postgresql://fusebench:{password}@{HEAD}/postgres"
    server = f"http://{HEAD}:4200"
    env = {"PREFECT_API_URL": f"{server}/api", "PREFECT_API_AUTH_STRING": f"engineer:{login}"}
    head, victim, survivor = connected_machines(stack, folder, env | {"FUSEBENCH_HISTORY_URL": database})
    start_postgres(stack, head, password)
    write_suite(folder)
    head.env = head.env | {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}
    head.serve(stack, "--head", "--host", HEAD)
    until("the head is up", lambda: "Prefect UI" in (head.home / "serve.txt").read_text())
    killed, _ = (worker.serve(stack, "--pool", "cpu") for worker in (victim, survivor))
    head.run(sys.executable, "-m", "fusebench", "deploy", "nightly.yaml")
    head.run(sys.executable, "-m", "prefect", "deployment", "run", "suite/nightly")

    until("each worker holds a cell", lambda: len(list(folder.glob("*/at-gate"))) == 2)
    killed.kill()
    survivor.run("nft", "-f", "-", stdin=CUT_OFF)
    # The survivor's cell goes on, and so has to report while it is cut off.
    (folder / "open").touch()
    time.sleep(cut_s)
    left_behind = subprocess.check_output(["ip", "netns", "pids", victim.namespace])
    survivor.run("nft", "delete", "table", "inet", "cut")
    until("the suite has ended", lambda: [suite for suite in head.results() if suite["finished_at"]])

    cells = head.results()[0]["cells"]
    run_ids = {cell["run_id"] for cell in cells}
    history = json.loads(head.run(sys.executable, "-m", "fusebench", "history", "--json"))["runs"]
    addresses = (f"{server}/api/admin/version", f"{server}/reports/{cells[0]['run_id']}/report.html")
    strangers = [victim.run(sys.executable, "-c", STATUS_OF, address) for address in addresses]
    stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file() and "ui" not in path.parts]
    return {
        "every cell has a verdict": all(
            cell["comparison"] and cell["comparison"]["accuracy"] for cell in cells
        ),
        "the cut-off worker's cell ran once": len(survivor.results()) == len(cells),
        "the killed worker left no process": not left_behind,
        "the head has every report": run_ids
        <= {page.parent.name for page in head.home.glob("*/*/report.html")},
        "the history has every cell": run_ids <= {run["run_id"] for run in history},
        "the server wants its password": strangers == ["401\n"] * 2,
        "no password is stored": not any(
            word.encode() in data for data in stored for word in (login, password)
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cut-s", type=float, default=60, help="how long the worker is cut off")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy the machines' homes here at the end")
    asked = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusebench-fleet-")))
        if asked.keep:
            stack.callback(shutil.copytree, folder, asked.keep, ignore=shutil.ignore_patterns("ui"))
        checks = run_fleet(stack, folder, asked.cut_s)
    for check, holds in checks.items():
        print("yes" if holds else "NO ", check)
    return not all(checks.values())


if __name__ == "__main__":
    # So that a time limit also clears up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
