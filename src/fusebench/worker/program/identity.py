"""Recognising a model in another run of its program."""

import hashlib
from typing import Any


def shapes_of(model: Any) -> str:
    """Return a digest of the parameters' names and shapes. A lazy layer has no shape yet."""
    shapes = [
        (name, None if hasattr(weight, "materialize") else tuple(weight.shape))
        for name, weight in model.named_parameters()
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
