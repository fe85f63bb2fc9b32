"""Starts the mock server, by itself or as a config's workload."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

MOCK = str(Path(__file__).with_name("mock_server.py"))


def workload(*flags, **params):
    command = ["{python}", "-S", MOCK, "--port", "{port}", *map(str, flags)]
    return {
        "kind": "server",
        "command": command,
        "prompts": ["One", "Two", "Three"],
        "new_tokens": 8,
    } | params


@contextmanager
def running(*flags):
    command = [sys.executable, "-S", MOCK, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()
