"""What an earlier release did not store with a run, worked out from what it did store."""

import re
from pathlib import Path
from typing import Any

from fusebench.config.presets import presets_folder
from fusebench.files import to_json


def installed_record(configs: object) -> dict[str, Any]:
    """Make the `inputs/installed.json` that a run of 0.1.0 lacks. Its paths tell where the presets were."""
    scripts = "|".join(re.escape(path.name) for path in presets_folder().glob("[!_]*.py"))
    found = re.findall(
        rf'"(/[^"]*/fusebench/configs(?=["/])|/[^"]*/configs(?=/(?:{scripts})))', to_json(configs)
    )
    return {"schema_version": 1, "presets": [folder for folder in set(found) if not Path(folder).exists()]}
