"""One run per device at a time, across all users and homes of a host.

The lock is the kernel's (flock), so it ends with its process, however that ends. It is taken by hand
because the file must be usable by whoever comes next, and must keep its holder's name while others try.
"""

import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fusebench.devices.discovery import Device
from fusebench.errors import FusebenchError
from fusebench.files import safe_name

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_REMIND_S = 60
_NOTE_BYTES = 400


def lock_folder() -> Path:
    # Not TMPDIR, which often differs from one user to the next.
    return Path(os.environ.get("FUSEBENCH_LOCK_DIR") or "/tmp/fusebench-locks").expanduser()


@contextmanager
def hold(device: Device, wait_s: float, holder: str) -> Iterator[None]:
    """Have the device to ourselves, after at most `wait_s`. Those who wait for us are shown `holder`."""
    path = lock_folder() / f"{safe_name(device.lock_id)}.lock"
    started = time.monotonic()
    reminded = started - _REMIND_S
    while (descriptor := _try_lock(path)) is None:
        now = time.monotonic()
        if now - started >= wait_s:
            raise FusebenchError(
                f"{device.name} is still held by {_holder(path)} after {wait_s:g} s. "
                "Wait for that run, choose another device, or raise device_options.wait_s."
            )
        if now - reminded >= _REMIND_S:
            logger.info("Waiting for %s, which is held by %s", device.name, _holder(path))
            reminded = now
        time.sleep(_POLL_S)
    try:
        _leave_note(descriptor, f"{holder[:100]} (process {os.getpid()}, since {time.strftime('%F %T')})")
        yield
    finally:
        _leave_note(descriptor, "")
        # Closing alone would leave the lock with any child that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def hold_all(devices: Iterable[Device], wait_s: float, holder: str) -> Iterator[None]:
    """Locks the devices in one order for everybody, so that two runs cannot wait for each other."""
    with ExitStack() as stack:
        for device in sorted(devices, key=lambda device: device.lock_id):
            stack.enter_context(hold(device, wait_s, holder))
        yield


def _try_lock(path: Path) -> int | None:
    descriptor = None
    try:
        descriptor = _open(path)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A cleaner of /tmp may have removed the file since we opened it.
        if os.fstat(descriptor).st_nlink:
            descriptor, held = None, descriptor
            return held
    except BlockingIOError:
        pass
    except OSError as error:
        raise FusebenchError(
            f"{path}: cannot be used as the device's lock ({error.strerror}). "
            "Set FUSEBENCH_LOCK_DIR to a folder that every user of the device can write."
        ) from None
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return None


def _open(path: Path) -> int:
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    # In a sticky folder Linux refuses O_CREAT on another user's file, so creating is a step of its own.
    with suppress(FileExistsError):
        descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL)
        with suppress(OSError):
            os.fchmod(descriptor, 0o666)
        return descriptor
    try:
        return os.open(path, flags | os.O_RDWR)
    except PermissionError:
        return os.open(path, flags | os.O_RDONLY)


def _leave_note(descriptor: int, note: str) -> None:
    with suppress(OSError):
        status = os.fstat(descriptor)
        # Anyone can write in the folder: never write through a hard link to some other file.
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, note.encode(errors="replace"), 0)


def _holder(path: Path) -> str:
    note = ""
    with (
        suppress(OSError),
        os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file,
    ):
        note = (file.read(_NOTE_BYTES) or b"").decode(errors="replace")
    return "".join(filter(str.isprintable, note)) or "another run"
