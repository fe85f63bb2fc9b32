"""Finds the calls that a step makes of the model, and compiles each of them once."""

import torch

from ...errors import NotApplied
from ...protocol import Plan
from ..finding import artefacts
from ..finding.site import Proof, Site
from . import Options
from .apply import engine_for

NEVER_RAN = artefacts.NEVER_RAN
_OLDEST_TORCH = "2.9"
# Each costs a whole compilation.
_MOST_PARTS = 3


def find(site: Site, options: Options) -> Plan:
    if torch.__version__ < _OLDEST_TORCH:
        raise NotApplied(f"it needs torch {_OLDEST_TORCH} or newer")
    engine = engine_for(site.module)
    exports = artefacts.exports_of(site, engine, [options.shapes], _MOST_PARTS)
    return exports.plan(engine, buckets=exports.buckets)


def count(proof: Proof) -> int:
    return proof.rise_of("compiled")
