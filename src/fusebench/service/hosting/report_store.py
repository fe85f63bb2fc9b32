"""Reports over HTTP: workers upload a run's reports, and browsers read them."""

import logging
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import httpx
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from fusebench import jobs, runs
from fusebench.config.history import load_settings
from fusebench.errors import FusebenchError
from fusebench.files import atomic

logger = logging.getLogger(__name__)

PREFIX = "/reports"
MAX_UPLOAD_BYTES = 256 << 20
MAX_LOG_BYTES = 4 << 20
MAX_LOGS = 100
VIEWS = {".html": "HTML report", ".xlsx": "Excel workbook", ".zip": "Download"}

_RUN_ID = re.compile(r"\d{8}-\d{6}-[\w.+=-]+")
# Marks a folder that an upload made. Any other, such as a run that `--out` put here, is never deleted.
_UPLOADED = ".uploaded"
_HEADERS = {
    # A report shares its origin with Prefect's UI, which keeps the password in the browser's storage.
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads allow-popups",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

Access = Callable[[Request], Awaitable[bool]]
"""Whether a request is let in."""


def uploads() -> Path:
    """Return the folder for the reports of runs that happened on other machines or outside the home."""
    return runs.home() / "reports"


def views(run_dir: Path) -> list[Path]:
    """List the files that get a link, the HTML first."""
    return [path for suffix in VIEWS for path in sorted(run_dir.glob(f"[!.]*{suffix}"))]


def link(base_url: str, run_id: str, name: str) -> str:
    return f"{base_url}{PREFIX}/{quote(run_id)}/{quote(name)}"


def upload(run_dir: Path, base_url: str, auth: Mapping[str, str]) -> None:
    """Send the reports, results and logs of a run that the store cannot read in place. Traces stay here."""
    logs = [log for log in sorted(run_dir.glob("logs/**/*.log")) if log.stat().st_size <= MAX_LOG_BYTES]
    with httpx.Client(headers=auth, timeout=60) as client:
        probe = client.head(link(base_url, run_dir.name, runs.RESULT))
        if probe.is_success and probe.headers.get("X-Fusebench-In-Place"):
            return
        for path in [*sorted(run_dir.glob("[!.]*.json")), *views(run_dir), *logs[:MAX_LOGS]]:
            if path.stat().st_size > MAX_UPLOAD_BYTES:
                logger.warning("%s stays here: the server takes %d MB a file.", path, MAX_UPLOAD_BYTES >> 20)
                continue
            with path.open("rb") as file:
                address = link(base_url, run_dir.name, path.relative_to(run_dir).as_posix())
                client.put(address, content=file).raise_for_status()


def build_app(allowed: Access) -> Starlette:
    async def handle(request: Request) -> Response:
        if not await allowed(request):
            challenge = {"WWW-Authenticate": 'Basic realm="fusebench", charset="UTF-8"'}
            return PlainTextResponse("Log in as you do to the Prefect server.", 401, challenge)
        run_id, name = request.path_params["run_id"], request.path_params["name"]
        if request.method == "PUT":
            return await _store(request, run_id, name)
        return await run_in_threadpool(_send, run_id, name)

    return Starlette(routes=[Route(PREFIX + "/{run_id}/{name:path}", handle, methods=["GET", "PUT"])])


def _inside(root: Path, run_id: str, name: str) -> Path | None:
    if not _RUN_ID.fullmatch(run_id) or "\0" in name:
        return None
    if any(len(part.encode()) > 255 for part in [run_id, *name.split("/")]) or len(name) > 1000:
        return None
    folder = (root / run_id).resolve()
    path = (folder / name).resolve()
    return path if folder in path.parents and folder / runs.CAPTURE not in path.parents else None


def _redraw(run_id: str, name: str) -> None:
    """Draw a page again that was deleted to save room."""
    page, run_dir = _inside(runs.home() / "runs", run_id, name), runs.home() / "runs" / run_id
    if page and page.name == runs.HTML and not (run_dir / runs.HTML).exists():
        with suppress(FusebenchError, OSError):
            if runs.load_result(run_dir).status != "running":
                jobs.write_reports(run_dir)


def _send(run_id: str, name: str) -> Response:
    _redraw(run_id, name)
    for root, mark in ((runs.home() / "runs", {"X-Fusebench-In-Place": "1"}), (uploads(), {})):
        path = _inside(root, run_id, name)
        if path and path.is_file():
            media_type = "text/plain" if path.suffix == ".log" else None
            return FileResponse(path, headers=_HEADERS | mark, media_type=media_type)
    return PlainTextResponse(
        "No such file. The machine that ran the job has its traces, samples and oldest reports.", 404
    )


async def _store(request: Request, run_id: str, name: str) -> Response:
    path = _inside(uploads(), run_id, name)
    if not path or path.suffix not in (*VIEWS, ".json", ".log"):
        return PlainTextResponse("Only a run's reports, results, recipe and logs are stored here.", 400)
    try:
        with suppress(FileExistsError):
            (uploads() / run_id).mkdir(parents=True)
            (uploads() / run_id / _UPLOADED).touch()
        with atomic(path) as partial, partial.open("wb") as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                    raise OverflowError
                file.write(chunk)
    except OverflowError:
        return PlainTextResponse(f"Larger than {MAX_UPLOAD_BYTES >> 20} MB.", 413)
    except OSError as error:
        return PlainTextResponse(f"Cannot be stored ({error.strerror}).", 507)
    return Response(status_code=204, background=BackgroundTask(_prune, run_id) if name == runs.HTML else None)


def _prune(newest: str) -> None:
    """Delete the uploads of the oldest runs until the rest fit."""
    room = load_settings().uploads_gb * 1e9
    folders = [mark.parent for mark in uploads().glob(f"*/{_UPLOADED}")]
    for folder in sorted(folders, key=lambda folder: (folder.name == newest, folder.name), reverse=True):
        # Another upload may be replacing a file, or deleting the folder.
        with suppress(FileNotFoundError):
            room -= sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if room < 0 and folder.name != newest:
            shutil.rmtree(folder, ignore_errors=True)
