"""Notices when torch.compile makes new code. This file does not import torch."""

import re
import sys

_LONGEST_CAUSE = 200


def graphs_compiled() -> int:
    """Return how many graphs this process has compiled so far."""
    records = sys.modules.get("torch._dynamo.utils")
    return int(records.counters["stats"]["unique_graphs"]) if records else 0


def latest_cause() -> str:
    """Return the check that the earlier code failed, as torch words it."""
    compilations = sys.modules["torch._dynamo.utils"].get_compilation_metrics()
    cause = getattr(compilations[-1], "recompile_reason", None) if compilations else None
    line = re.sub(r"^\d+/\d+: ", "", (cause or "").strip().partition("\n")[0])
    return re.split(r"\s+# |\. Guard failed", line)[0].strip()[:_LONGEST_CAUSE]
