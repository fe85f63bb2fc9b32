"""Did this optimisation make my model faster, is the output still right, and which operators explain it?

The names in `__all__` are the whole public Python API. Every submodule is private.
"""

from typing import TYPE_CHECKING

from fusebench.errors import FusebenchError, InputError

if TYPE_CHECKING:
    from fusebench.api import (
        Profiler,
        compare_models,
        comparison_tables,
        profile_tables,
        result_tables,
        run,
        tune_model,
    )

__version__ = "0.3.0"
__all__ = [
    "FusebenchError",
    "InputError",
    "Profiler",
    "__version__",
    "compare_models",
    "comparison_tables",
    "profile_tables",
    "result_tables",
    "run",
    "tune_model",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    # Loaded on first use, so that the command line starts quickly.
    if name in __all__:
        from fusebench import api

        return getattr(api, name)
    raise AttributeError(f"module 'fusebench' has no attribute {name!r}")
