"""`fusebench doctor --self-test`: every check in turn, then a report and an archive of the evidence."""

import logging
import os
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.config.device import DeviceOptions
from fusebench.devices.discovery import Device, resolve_device
from fusebench.devices.lock import hold
from fusebench.doctor.archive import Anonymizer, write_archive
from fusebench.doctor.checks import DeviceCheck, DeviceChecks, NotApplicable
from fusebench.doctor.evidence import describe_machine, log_commands
from fusebench.errors import FusebenchError, InputError
from fusebench.files import safe_name, write_text
from fusebench.measure.worker import SideFault

logger = logging.getLogger(__name__)

_LOG_BYTES = 20_000


def with_self_test(findings: dict[str, Any], device: str | None, out: Path | None) -> dict[str, Any]:
    """Runs the self-test, and adds `self_test`, `report` (a JSON file) and `archive` to `findings`."""
    # Not `auto`: a broken accelerator must be tested, not passed over.
    name = device or next((found["name"] for found in findings["devices"] if found["name"] != "cpu"), "cpu")
    parent = out.expanduser().absolute() if out else runs.home() / "doctor"
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{parent}: cannot write the report here ({error.strerror}).") from None
    report = parent / f"self-test-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.json"
    with tempfile.TemporaryDirectory(prefix="fusebench-self-test-", ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        with log_commands(folder / "commands.txt"):
            checks = _run(name.strip().lower(), findings["python"], folder, asked=device is not None)
            describe_machine(findings["python"], folder / "machine")
        findings = findings | {"self_test": {"device": name, "checks": checks}}
        anonymizer = Anonymizer()
        logs = {
            log.name: anonymizer.text(log.read_bytes().decode(errors="replace"))[-_LOG_BYTES:]
            for log in sorted(folder.glob("*.log"))
        }
        text = anonymizer.as_json(findings | {"logs": logs})
        for path in (report, folder / "report.json"):
            write_text(path, text)
        write_archive(folder, report.with_suffix(".zip"))
    return findings | {"report": str(report), "archive": str(report.with_suffix(".zip"))}


def _run(name: str, python: str, folder: Path, asked: bool) -> list[dict[str, Any]]:
    options = DeviceOptions()
    # What is wrong with torch on an accelerator is for the checks to tell.
    needs_torch = name in ("cpu", "auto")
    try:
        device = resolve_device(name, options, python=python, needs_torch=needs_torch)
    except InputError as error:
        if asked:
            raise
        return [{"name": "device", "status": "failed", "seconds": None, "detail": str(error)}]
    if device.cann:
        # CANN gives the cause of most failures only in logs of its own.
        device = replace(device, env={**device.env, "ASCEND_PROCESS_LOG_PATH": str(folder / "cann-logs")})
    with hold(device, options.wait_s, "fusebench doctor --self-test"):
        return _run_checks(device, python, folder)


def _run_checks(device: Device, python: str, folder: Path) -> list[dict[str, Any]]:
    checks = DeviceChecks(device, python, folder)
    results: dict[str, dict[str, Any]] = {}
    interrupted = False
    try:
        for check in checks.listed():
            started = time.monotonic()
            if interrupted:
                status, detail = "skipped", "the self-test was interrupted"
            elif check.needs and results[check.needs]["status"] != "passed":
                status, detail = "skipped", f"it needs '{check.needs}'"
            else:
                try:
                    status, detail = _attempt(check, folder)
                except KeyboardInterrupt:
                    # Whoever gives up on a check that hangs still needs the archive.
                    status, detail, interrupted = "failed", "interrupted", True
            if status == "failed":
                checks.end_worker()
            seconds = round(time.monotonic() - started, 2)
            results[check.title] = {
                "name": check.title,
                "status": status,
                "seconds": seconds,
                "detail": detail,
            }
    finally:
        checks.end_worker()
    return list(results.values())


def _attempt(check: DeviceCheck, folder: Path) -> tuple[str, str]:
    logger.info("Trying: %s", check.title)
    with (folder / "worker.log").open("a") as log:
        log.write(f"--- {check.title}\n")
    try:
        return "passed", check.run()
    except NotApplicable as reason:
        return "skipped", str(reason)
    except Exception as error:
        # Real hardware is where our readers meet new things, and the report must still be written.
        write_text(folder / "tracebacks" / f"{safe_name(check.title)}.txt", traceback.format_exc())
        if isinstance(error, SideFault):
            return "failed", error.reason
        prefix = "" if isinstance(error, FusebenchError) else f"{type(error).__name__}: "
        return "failed", f"{prefix}{error}"
