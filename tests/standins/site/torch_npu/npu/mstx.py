from itertools import count

from .._log import log

_ids = count(1)
_open = set()


class mstx:
    @staticmethod
    def range_start(message, stream=None, domain="default"):
        if not message or not isinstance(message, str) or type(stream).__name__ not in ("NoneType", "Stream"):
            raise ValueError("Invalid message or stream for mstx.range_start")
        _open.add(range_id := next(_ids))
        log("range_start", message=message)
        return range_id

    @staticmethod
    def range_end(range_id, domain="default"):
        _open.remove(range_id)
