"""The same random numbers in every worker, so that an unseeded model has the same weights on both sides."""

import hashlib
import random
import sys
from operator import methodcaller

from .import_hooks import when_imported

SEED = 0
_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}


def seed_now(offset: int = 0) -> None:
    random.seed(SEED + offset)
    for name, seeder in _SEEDERS.items():
        if name in sys.modules:
            getattr(sys.modules[name], seeder)(SEED + offset)


def state(device: str) -> str:
    """Returns a digest of the global generators, equal for two sides that drew alike from one seed."""
    states: list[object] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        _, keys, *rest = numpy.get_state()
        states += [keys.tolist(), rest]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().tolist())
        accelerator = getattr(torch, device.partition(":")[0], None)
        if device != "cpu" and (read := getattr(accelerator, "get_rng_state", None)):
            states.append(read(device).tolist())
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]


def seed_now_and_on_import() -> None:
    """Seeds each library when it is imported, so that a NumPy workload need not import torch."""
    random.seed(SEED)
    for name, seeder in _SEEDERS.items():
        when_imported(name, methodcaller(seeder, SEED))
