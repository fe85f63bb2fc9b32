"""A step that waits, so that its time is known even on a busy machine, and changes to plant in it."""

import os
import signal
import time
from pathlib import Path

import numpy as np

SAVED_S = {}


def build(device, step_s=0.02):
    def step(x=(1.0, 2.0, 3.0)):
        time.sleep(step_s - sum(SAVED_S.values()) - 0.004 * ("QUICK" in os.environ))
        return np.square(x)

    step.further_inputs = [(4.0, 5.0, 6.0), (-7.0, 8.0, 9.0)]
    return step


def save(step, what, seconds):
    SAVED_S[what] = seconds
    return lambda: step()


def start_slowly(step, seconds):
    time.sleep(seconds)
    return nothing(step)


def nothing(step):
    return lambda: step()


def wrong(step):
    SAVED_S["wrong"] = 0.008
    return lambda: 2 * step()


def wrong_on_the_last_input(step):
    SAVED_S["wrong"] = 0.006

    def changed():
        output = step()
        return -output if output[0] == 49 else output

    return changed


def crash(step):
    return lambda: os.kill(os.getpid(), signal.SIGSEGV)


def hang(step):
    return lambda: time.sleep(1000)


def kill_the_run_once(step, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        time.sleep(1000)
    return nothing(step)
