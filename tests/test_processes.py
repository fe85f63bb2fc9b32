import sys

import psutil
import pytest

from fusebench import processes


def test_arguments_are_never_read_by_a_shell():
    assert processes.run(["echo", "$HOME; a b"], timeout_s=60).output == "$HOME; a b\n"


def test_a_missing_program_is_named():
    with pytest.raises(processes.StartError, match="no-such-program"):
        processes.run(["no-such-program"], timeout_s=60)


def test_the_time_limit_ends_a_program():
    assert processes.run(["sleep", "600"], timeout_s=0.1).ending == "timed out"


def test_a_grandchild_in_a_session_of_its_own_ends_with_the_program():
    script = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    pid = int(processes.run([sys.executable, "-c", script], timeout_s=60).output)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
