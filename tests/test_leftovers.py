"""What a killed process leaves is cleared by the next command."""

import json
import signal
import subprocess
import sys

import pytest

from fusebench import runs

HOLDS_A_RUN = """
import sys
from fusebench import runs
run_dir = runs.start_run(sys.argv[1], "killed", {}, sys.argv[2])
(run_dir / "work" / "side").mkdir(parents=True)
(runs.unpacking_folder() / "trace.json").touch()
print(run_dir, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("flow", "number"), [("tune", signal.SIGKILL), ("bisect", signal.SIGTERM)])
def test_the_next_run_clears_up_after_a_dead_process_and_spares_a_live_one(home, tmp_path, flow, number):
    command = [sys.executable, "-c", HOLDS_A_RUN, flow, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        run_dir = tmp_path / process.stdout.readline().strip()

        def after_another_run():
            runs.finish_run(runs.start_run("analyze", "next", {}))
            status = json.loads((run_dir / runs.RESULT).read_text())["status"]
            return status, (run_dir / "work").exists(), len(list(home.glob("unpacked/*")))

        assert after_another_run() == ("running", True, 1)
        process.send_signal(number)
        process.wait()
    assert after_another_run() == ("crashed", False, 0)
    assert list(home.glob("active/*")) == []
