"""The same random numbers in every worker, so that an unseeded model has the same weights on both sides."""

import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

SEED = 0
_SEEDERS: dict[str, Callable[[ModuleType], object]] = {
    "numpy.random": lambda module: module.seed(SEED),
    "torch": lambda module: module.manual_seed(SEED),
}


def seed_now() -> None:
    random.seed(SEED)
    for name, seed in _SEEDERS.items():
        if name in sys.modules:
            seed(sys.modules[name])


def seed_now_and_on_import() -> None:
    """Importing torch only to seed it would make every NumPy workload pay for it."""
    seed_now()
    if not any(isinstance(finder, _SeedingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SeedingFinder())


class _SeedingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SEEDERS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            _SEEDERS[name](module)

        vars(spec.loader)["exec_module"] = execute_and_seed
        return spec
