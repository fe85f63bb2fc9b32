"""What a command prints. It goes to files, since reading a pipe would compete with it for the cores."""

from __future__ import annotations

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...worker.errors import WorkloadError

MAX_PRINTED_BYTES = 1 << 30
_LOOK_EVERY_S = 1
_BYTES_PER_LINE = 200


class Printed(NamedTuple):
    stdout: Path
    stderr: Path

    @contextmanager
    def limited(self) -> Iterator[list[subprocess.Popen[bytes]]]:
        """Kill the programs that are put in the list before they can fill the disk."""
        programs: list[subprocess.Popen[bytes]] = []
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_LOOK_EVERY_S):
                for program in programs if self._is_too_long() else ():
                    program.kill()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield programs
        finally:
            ended.set()
            watcher.join()
        if self._is_too_long():
            raise WorkloadError(
                f"The command printed more than {MAX_PRINTED_BYTES >> 20:,} MB, the limit for one run."
            )

    def tail(self, lines: int) -> str:
        kept = []
        for path in self:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _BYTES_PER_LINE * lines))
                cut, text = file.tell(), file.read().decode(errors="replace")
            # A word that is cut may be the end of a secret, which would not be recognised.
            kept += ("".join(text.split(None, 1)[1:]) if cut else text).splitlines()[-lines:]
        return "\n".join(kept)

    def _is_too_long(self) -> bool:
        return sum(path.stat().st_size for path in self) > MAX_PRINTED_BYTES


@contextmanager
def unnamed_files(folder: Path) -> Iterator[Printed]:
    """Open files that have no name, and so are gone even after a kill, since their text is not masked yet."""
    with tempfile.TemporaryFile(dir=folder) as stdout, tempfile.TemporaryFile(dir=folder) as stderr:
        yield Printed(Path(f"/dev/fd/{stdout.fileno()}"), Path(f"/dev/fd/{stderr.fileno()}"))
