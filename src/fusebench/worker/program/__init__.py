"""What runs inside a user's unchanged program: it watches the program's models, or gives them recipes.

`startup/sitecustomize.py` calls `start` before the program's first line. Nothing here imports torch before
the program does, so that the variables which the program sets first still count.
"""

import json


def start(settings_json: str) -> None:
    settings = json.loads(settings_json)
    if "targets" in settings:
        from .applying import Applier

        Applier(settings)
    elif "folder" in settings:
        from .watching import Watcher

        Watcher(settings)
