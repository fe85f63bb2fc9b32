"""The Python packages that CANN's operator compiler imports, and that torch_npu does not ask pip for.

The compiler may first start at a model's first convolution, long after its weights were fetched.
"""

import re
from collections.abc import Mapping

CANN_PACKAGES = ("absl-py", "attrs", "cffi", "decorator", "psutil", "pyyaml", "scipy", "sympy", "numpy")
# Ascend's own guide installs NumPy 2 beside this release, and CANN 8.2 is known to fail with it.
_FIRST_WITH_NUMPY_2 = 9


def compiler_needs(packages: Mapping[str, str | None], cann: str | None) -> list[str]:
    """Lists what must change before the compiler can start, given the versions of CANN_PACKAGES."""
    needs = []
    if absent := [name for name in CANN_PACKAGES if not packages.get(name)]:
        needs.append(f"CANN's Python packages (pip install {' '.join(absent)})")
    if has_numpy_2(packages) and 0 < _major(cann) < _FIRST_WITH_NUMPY_2:
        needs.append(f"NumPy 1 for CANN {cann}, not {packages['numpy']} (pip install 'numpy<2')")
    return needs


def has_numpy_2(packages: Mapping[str, str | None]) -> bool:
    return _major(packages.get("numpy")) >= 2


def _major(version: str | None) -> int:
    found = re.match("[0-9]{1,4}", version or "")
    return int(found[0]) if found else 0
