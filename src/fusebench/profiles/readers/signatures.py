"""What a file is when it is not what its name promises, so that a refusal can say so."""

import re
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 1 << 16
_SAVE_AS_CSV = "Save the sheet as CSV."
_WORKBOOK = rb"PK.*?(\[Content_Types\]\.xml|xl/workbook|xl/worksheets|docProps/|opendocument\.spreadsheet)"
_SIGNATURES = (
    (rb"\s*\Z", "is empty."),
    (rb"\0+\Z", "holds only zero bytes, as after a full disk or a broken copy. Copy it again."),
    (_WORKBOOK, f"is a workbook, whatever its name. {_SAVE_AS_CSV}"),
    (rb"\xd0\xcf\x11\xe0", f"is an old or encrypted Excel workbook, whatever its name. {_SAVE_AS_CSV}"),
    (rb"PK\x03\x04", "is a zip archive. Give its own path, or unpack it."),
    (rb"7z\xbc\xaf", "is a 7-Zip archive. Unpack it, or pack it as .zip or .tar.gz."),
    (rb"Rar!\x1a", "is a RAR archive. Unpack it, or pack it as .zip or .tar.gz."),
    (rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY", "is compressed with zstd, xz or bzip2. Unpack it."),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself. Run 'git lfs pull'."),
    (rb"(?i:\s*<(!doctype html|html))", "is a web page. Download the raw file instead."),
    (rb"PAR1", "is a Parquet file, which no profiler that is read here writes."),
)
_SUFFIXES = {
    ".nsys-rep": "Nsight Systems",
    ".qdrep": "Nsight Systems",
    ".ncu-rep": "Nsight Compute",
    ".pftrace": "Perfetto's binary format",
    ".pb": "TensorFlow's or JAX's profiler",
}
FOREIGN_SUFFIXES = (".xlsx", ".xls", ".ods", ".7z", ".rar", ".zst", ".csv.gz", *_SUFFIXES)


def _head(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return None


def is_zip(path: Path) -> bool:
    """Tell whether a file is a zip archive to look for profiles in, which a workbook is not."""
    head = _head(path) or b""
    named = path.suffix.lower() == ".zip"
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and (named or not re.match(_WORKBOOK, head, re.S))


def describe_other_format(path: Path, reads_gzip: bool = False) -> str | None:
    """Return the rest of a sentence that starts with the file's name, if it is of a known other kind."""
    if (head := _head(path)) is None:
        return None
    if found := next((words for start, words in _SIGNATURES if re.match(start, head, re.S)), None):
        return found
    if head.startswith(b"\x1f\x8b") and not reads_gzip:
        return "is compressed with gzip, and holds neither a trace nor a tar archive. Unpack it."
    if tool := _SUFFIXES.get(path.suffix.lower()):
        return f"comes from {tool}, which is not read. Capture with torch.profiler, torch_npu or msprof."
    return None
