"""pyACL: it returns error codes and raises nothing."""

import os
from pathlib import Path

from standin_device import log, state, write_database

_REFUSED = 107002


def init():
    state["acl"] = True
    return 0 if state["ge"] else _REFUSED


def finalize():
    """The profiler's data is whole only after a clean end."""
    if state["context"] is None and os.environ.get("MSPROF_STANDIN_RESULT"):
        write_database(Path(os.environ["MSPROF_STANDIN_RESULT"]) / "msprof_20260101000000.db")
    return 0


class rt:
    @staticmethod
    def set_device(index):
        log("set_device", index=index)
        state["device"] = index
        return 0 if state["acl"] and not os.environ.get("GE_STANDIN_DEVICE_BUSY") else _REFUSED

    @staticmethod
    def create_context(index):
        state["context"] = "ours"
        return "ours", 0 if index == state["device"] else _REFUSED

    @staticmethod
    def ctx_get_current_default_stream():
        return "stream", 0 if state["context"] == "ours" else _REFUSED

    @staticmethod
    def set_context(context):
        state["context"] = context
        return 0

    @staticmethod
    def destroy_context(context):
        state["context"] = None
        return 0

    @staticmethod
    def reset_device(index):
        return 0 if index == state["device"] else _REFUSED
