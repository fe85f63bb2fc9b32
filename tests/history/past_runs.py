"""Run folders with chosen figures, and a webhook that records what it gets."""

import json
import socket
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

from fusebench import runs
from fusebench.files import safe_name

FIRST_DAY = datetime(2025, 1, 1, 2, tzinfo=timezone.utc)


def comparison(baseline_s=0.1, variant_s=0.08, memory=2**30, error=1e-3, norm_us=1000.0, **fields):
    return {
        "variant": "fused",
        "verdict": "faster",
        "reason": None,
        "improvement_pct": 100 * (1 - variant_s / baseline_s),
        "baseline_latency_s": baseline_s,
        "variant_latency_s": variant_s,
        "baseline_peak_memory_bytes": 2**30,
        "variant_peak_memory_bytes": memory,
        "accuracy_detail": {"relative_l2": error},
        "explanation": {
            "ops": [
                {"op_type": "MatMul", "baseline_us": 70000.0, "variant_us": 70000.0},
                {"op_type": "RmsNorm", "baseline_us": 0.0, "variant_us": norm_us},
            ]
        },
        **fields,
    }


def write_run(
    day, *comparisons, name="sana", parent=None, driver="24.1", commit="a" * 40, chip="Ascend910B2", **fields
):
    run_dir = (parent or runs.home() / "runs") / f"run-{safe_name(name)}-{day:04}"
    run_dir.mkdir(parents=True)
    result = {
        "schema_version": 1,
        "run_id": run_dir.name,
        "flow": "benchmark",
        "name": name,
        "host": socket.gethostname(),
        "status": "finished",
        "started_at": (FIRST_DAY + timedelta(days=day)).isoformat(),
        "device": "npu:0",
        "fingerprint": {"device_name": chip, "driver": driver, "torch": "2.6.0"},
        "source": {"url": "sana.git", "commit": commit},
        "workload": {"kind": "sana-video", "params": {"frames": 81}},
        "comparisons": list(comparisons or [comparison()]),
        **fields,
    }
    (run_dir / runs.RESULT).write_text(json.dumps(result))
    (run_dir / runs.CONFIG).write_text(json.dumps({"name": name}))
    return run_dir


def write_regression(**fields):
    """Six steady runs, then three in which a new driver and commit slow the variant by a tenth."""
    steady = [write_run(day, **fields) for day in range(6)]
    slow = comparison(variant_s=0.088, norm_us=9000.0)
    return steady + [write_run(day, slow, driver="25.0", commit="b" * 40, **fields) for day in range(6, 9)]


@contextmanager
def webhook(answer=lambda path, body: (200, {})):
    """Yield its address and the (path, body) of each request. `answer` gives a status and a body, or None."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.append((self.path, body))
            if reply := answer(self.path, body):
                self.send_response(reply[0])
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()
