"""`make device-check`: the self-test, the demo, a short `tune` and generation on this machine's accelerator.

It downloads nothing, ends within ten minutes, and leaves all the evidence in one archive.
Usage: python -m tests.device_check [--device npu:1] [--out FOLDER]
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from fusebench import processes
from fusebench.devices.discovery import VENDORS, visible_devices
from fusebench.doctor.archive import write_archive
from fusebench.errors import FusebenchError

LIMIT_S = 570
SHORT = ["measure.budget_s=45", "measure.max_processes=3"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "PREFECT_API_URL": ""}
SAVE_MODEL = """
import pathlib, sys
from tests.worker.workloads import tiny_models
tiny_models.saved(pathlib.Path(sys.argv[1]), "llama")
"""
# Masking cannot see into compressed files, and pages are large.
LEFT_OUT = (".xlsx", ".parquet", ".zip", ".html")


def first_accelerator():
    for kind in VENDORS:
        if visible_devices(kind):
            return f"{kind}:0"
    raise FusebenchError(
        "There is no NPU and no GPU here. To try the check itself: make device-check DEVICE=cpu"
    )


def fusebench(*arguments, settings=()):
    return ["-m", "fusebench", *arguments, *(word for setting in settings for word in ("--set", setting))]


def jobs(device, evidence, scratch):
    """Yields each job's name, its share of the time that is left, and its arguments for Python."""
    on_device = [f"device={device}", *SHORT]
    yield "self-test", 0.4, fusebench("doctor", "--self-test", "--device", device, "--out", scratch)
    yield "demo", 0.4, fusebench("run", "sana-video", "--out", evidence / "demo", settings=on_device)
    yield "model", 0.2, ["-c", SAVE_MODEL, scratch]
    generation = [*on_device, f"workload.model={scratch / 'llama'}", "profile.enabled=false"]
    yield (
        "generation",
        0.4,
        fusebench("run", "generate", "--out", evidence / "generation", settings=generation),
    )
    tuning = [*on_device, "tune.budget_s=60", "profile.enabled=false"]
    yield "tune", 1, fusebench("tune", "sana-video", "--out", evidence / "tune", settings=tuning)


def unsound_trials(folder):
    """Returns the comparisons that did not pass the accuracy gate, although the command succeeded."""
    results = (json.loads(path.read_text()) for path in folder.glob("*/result.json"))
    trials = (trial for result in results for trial in result.get("comparisons") or ())
    return [f"{trial['variant']} is {trial['verdict']}" for trial in trials if trial["accuracy"] != "passed"]


def check(device, evidence, scratch):
    deadline, lines = time.monotonic() + LIMIT_S, []
    env = OFFLINE | {"FUSEBENCH_HOME": str(scratch / "home")}
    for name, share, arguments in jobs(device, evidence, scratch):
        limit_s, start = share * (deadline - time.monotonic()), time.monotonic()
        command = [sys.executable, *map(str, arguments)]
        finished = processes.run(command, timeout_s=limit_s, env=env, log=evidence / f"{name}.log")
        faults = unsound_trials(evidence / name) if finished.ok else [f"it {finished.ending}"]
        outcome = f"FAILED: {'; '.join(faults)}" if faults else "passed"
        lines.append(f"{name:<11} {time.monotonic() - start:4.0f} s  {outcome}")
        print(lines[-1], flush=True)
    for self_test in scratch.glob("self-test-*.zip"):
        shutil.unpack_archive(self_test, evidence / "self-test")
    (evidence / "summary.txt").write_text("\n".join([device, *lines, ""]))
    return all(line.endswith("passed") for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("build"))
    asked = parser.parse_args()
    device = asked.device or first_accelerator()
    asked.out.mkdir(parents=True, exist_ok=True)
    archive = asked.out / f"device-check-{time.strftime('%Y%m%d-%H%M%S')}.zip"
    with tempfile.TemporaryDirectory() as evidence, tempfile.TemporaryDirectory() as scratch:
        try:
            return 0 if check(device, Path(evidence), Path(scratch)) else 1
        finally:
            for path in [path for path in Path(evidence).rglob("*") if path.suffix in LEFT_OUT]:
                path.unlink()
            write_archive(Path(evidence), archive)
            print(f"The evidence from {device} is in {archive}. Secrets and user names are masked.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FusebenchError as error:
        sys.exit(str(error))
