"""Where an optimisation goes in one model. It is found once in a run, and then every process applies it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class PlanStore:
    folder: Path
    workload: Mapping[str, Any]
    """All that tells one side's model from another's, apart from the optimisations."""

    def get(self, options: Sequence[Mapping[str, Any]]) -> Any:
        """Return the plan for the last of `options`, on a model that has the earlier ones."""
        file = self._file(options)
        return json.loads(file.read_bytes()) if file.is_file() else None

    def put(self, options: Sequence[Mapping[str, Any]], plan: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(plan))
        draft.replace(self._file(options))

    def _file(self, options: Sequence[Mapping[str, Any]]) -> Path:
        key = json.dumps([self.workload, list(options)], sort_keys=True)
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
