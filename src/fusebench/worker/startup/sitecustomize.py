"""Installs the hooks that the environment asks for, when a Python starts."""

import importlib
import os
import sys


def _install() -> None:
    reads, checkouts = map(importlib.import_module, ("fusebench_reads", "fusebench_checkout"))
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if reads.VARIABLE in os.environ:
        reads.start()
        # The script, which Python opens in C and has forgotten by the time that it exits.
        for script in filter(os.path.isfile, getattr(sys, "argv", [])[:1]):
            reads.note(script, reads.OPENED)
    checkout = checkouts.load(os.environ.get(checkouts.VARIABLE))
    if checkout:
        checkout.install(reads.note)
    # This file hides the installation's own sitecustomize, if there is one.
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _install()
