"""A private PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import require


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def postgres():
    """Yields the URL of an empty database."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    require(found[-1], "PostgreSQL is not installed")
    programs, port, password = Path(found[-1]).parent, free_port(), "database-password"
    # It refuses to run as root.
    user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="fusebench-postgres-") as name:
        folder = Path(name)
        (folder / "password").write_text(password)
        if user:
            os.chown(folder, 65534, 65534)
            os.chown(folder / "password", 65534, 65534)

        def run(program, *arguments):
            command = [programs / program, "-D", folder / "data", *arguments]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL, timeout=200, **user)

        run(
            "initdb", "-U", "fusebench", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"
        )
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync=off"
        run("pg_ctl", "start", "-w", "-t", "180", "-l", folder / "log", "-o", options)
        try:
            yield f"postgresql://fusebench:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
