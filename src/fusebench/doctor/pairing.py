"""Which releases of torch, torch_npu and CANN go together, by Ascend's published table."""

import re
from dataclasses import dataclass
from typing import Literal

# For each line of CANN, its torch_npu releases for torch 2.6 and up. Each needs the torch of its own number.
PAIRS = {
    "8.2": ("2.6.0",),
    "8.3": ("2.6.0.post3", "2.7.1", "2.8.0"),
    "8.5": ("2.6.0.post5", "2.7.1.post2", "2.8.0.post2", "2.9.0"),
    "9.0": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0"),
    "9.1": (
        *("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
        *("2.7.1.post10", "2.9.0.post8", "2.10.0.post6", "2.11.0.post2", "2.12.0.post2"),
    ),
    "9.2": (
        "2.7.1.post11",
        "2.9.0.post9",
        "2.10.0.post7",
        "2.11.0.post3",
        "2.12.0.post3",
        "2.13.0",
        "2.14.0",
    ),
}


@dataclass(frozen=True)
class Pairing:
    status: Literal["matched", "unlisted", "mismatched", "missing"]
    """unlisted may well work; mismatched cannot."""
    message: str


def check_pairing(torch: str | None, torch_npu: str | None, cann: str | None) -> Pairing:
    line = _release(cann or "", parts=2)
    advice = _advice(line, torch)
    if torch is None or torch_npu is None:
        return Pairing("missing", f"{'torch' if torch is None else 'torch_npu'} is not installed. {advice}")
    if _release(torch, parts=2) != _release(torch_npu, parts=2):
        return Pairing("mismatched", f"torch_npu {torch_npu} cannot load into torch {torch}. {advice}")
    three = f"torch {torch}, torch_npu {torch_npu} and CANN {cann or 'of unknown version'}"
    if _release(torch) == _release(torch_npu) and torch_npu.partition("+")[0] in PAIRS.get(line, ()):
        return Pairing("matched", f"{three} are a published match.")
    return Pairing("unlisted", f"{three} are not a match that we know of, but may work. {advice}")


def _release(version: str, parts: int = 3) -> str:
    found = re.match(r"\.".join(["[0-9]+"] * parts), version)
    return found[0] if found else ""


def _advice(line: str, torch: str | None) -> str:
    if line not in PAIRS:
        return (
            f"We know the pairs for CANN {', '.join(PAIRS)}; for others, see the compatibility table "
            "at github.com/Ascend/pytorch."
        )
    # Keeping the installed torch is the smaller change.
    fitting = [version for version in PAIRS[line] if _release(version) == _release(torch or "")]
    newest = (fitting or PAIRS[line])[-1]
    torches = ", ".join(dict.fromkeys(map(_release, PAIRS[line])))
    return (
        f"CANN {line} goes with torch {torches}: "
        f"pip install torch=={_release(newest)} torch_npu=={newest} "
        "(add PyTorch's index of CPU builds with --extra-index-url: torch_npu may pin torch's +cpu build)"
    )
