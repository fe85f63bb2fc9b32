import json
import os
from functools import cache
from pathlib import Path


def log(call, **details):
    if path := os.environ.get("STANDIN_LOG"):
        with Path(path).open("a") as file:
            file.write(json.dumps({"call": call, "pid": os.getpid(), **details}) + "\n")


log_once = cache(log)
