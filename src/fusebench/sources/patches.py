"""Applying one patch to a workspace: a unified diff, an overlay, or a replaced function."""

import codecs
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from fusebench.config.source import Patch
from fusebench.errors import FusebenchError, InputError, suggest
from fusebench.files import decode_text, read_text
from fusebench.sources.functions import ReplaceError, replace_function

if TYPE_CHECKING:
    from git import Git

MAX_PATCH_BYTES = 64 << 20


class PatchError(FusebenchError):
    """A patch does not apply, or changes nothing."""


def patch_name(patch: Patch) -> str:
    return f"The patch {patch.diff or patch.overlay or patch.function or f'for {patch.target}'}"


def apply_patch(patch: Patch, root: Path, git: "Git") -> None:
    try:
        if patch.diff:
            _apply_diff(Path(patch.diff), root, git)
        elif patch.overlay:
            _apply_overlay(Path(patch.overlay), patch.target, root)
        else:
            _apply_function(patch, root)
    except (PatchError, ReplaceError, InputError, OSError) as error:
        raise PatchError(f"{patch_name(patch)} does not apply: {error}") from None


def _apply_diff(path: Path, root: Path, git: "Git") -> None:
    if path.stat().st_size > MAX_PATCH_BYTES:
        raise PatchError(f"it is larger than {MAX_PATCH_BYTES >> 20} MB.")
    saved = path.read_bytes()
    forms = [saved.removeprefix(codecs.BOM_UTF8)]
    try:
        text = decode_text(saved)
    except UnicodeDecodeError:
        pass
    else:
        # An editor may have changed the encoding or the line ends, or dropped the last one.
        text = re.sub(r"\r+\n?", "\n", text)
        clean = (text if text.endswith("\n") else text + "\n").encode()
        # Line ends are the patched file's own only where the headers do not share them.
        forms = [*forms, clean] if re.search(rb"^\+\+\+ [^\r\n]*\n", saved, re.M) else [clean]
        forms.append(_with_crlf_lines(clean))
    faults = []
    with tempfile.NamedTemporaryFile(suffix=".diff") as file:
        for form in dict.fromkeys(forms):
            Path(file.name).write_bytes(form)
            status, _, fault = git.apply(
                f"-p{_leading_folders(form, root)}",
                "--whitespace=nowarn",
                file.name,
                with_exceptions=False,
                with_extended_output=True,
            )
            if status == 0:
                return
            faults.append(fault.replace(file.name, path.name))
    if re.search("No valid patches|unrecognized input", faults[0]):
        raise PatchError("it holds no unified diff. Write one with `git diff`.")
    raise PatchError("; ".join(line.removeprefix("error: ") for line in faults[0].splitlines()[:6]) + ".")


def _with_crlf_lines(diff: bytes) -> bytes:
    """Return the same change for files with Windows line ends."""
    return re.sub(rb"^(?!--- |\+\+\+ )([ +-].*)\n", rb"\1\r\n", diff, flags=re.M)


def _leading_folders(diff: bytes, root: Path) -> int:
    """Return 1 for `a/x.py` and `b/x.py`, or `old/` and `new/`, and 0 if paths start at the top folder."""
    for old, new in re.findall(rb'^--- "?([^\t\r\n"]+).*\n\+\+\+ "?([^\t\r\n"]+)', diff, re.M):
        names = [name.decode(errors="replace") for name in (old, new) if name != b"/dev/null"]
        if all(name.startswith(("a/", "b/")) for name in names):
            return 1
        if any((root / name).is_file() or "/" not in name for name in names) or old == new:
            return 0
    return 0 if re.search(rb"^diff --git (\S+) \1\r?$", diff, re.M) else 1


def _inside(root: Path, name: str | Path) -> Path:
    # Links in the repository may point anywhere.
    path = (root / name).resolve()
    if not path.is_relative_to(root.resolve()):
        raise PatchError(f"{name} leads out of the repository through a link.")
    return path


def _apply_overlay(overlay: Path, target: str | None, root: Path) -> None:
    if overlay.is_dir():
        files = [file.relative_to(overlay) for file in sorted(overlay.rglob("*")) if file.is_file()]
        copies = {
            Path(target or "") / file: overlay / file
            for file in files
            if not {".git", "__pycache__"} & set(file.parts)
        }
    else:
        name = Path(target or "")
        copies = {name / overlay.name if (root / name).is_dir() else name: overlay}
    for name, file in copies.items():
        copy = _inside(root, name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        is_new = not copy.exists()
        copy.write_bytes(file.read_bytes())
        if is_new:
            copy.chmod(copy.stat().st_mode | file.stat().st_mode & 0o111)


def _apply_function(patch: Patch, root: Path) -> None:
    name, _, function = (patch.target or "").rpartition(":")
    path = _inside(root, name)
    if not path.is_file():
        hint = suggest(name, [str(file.relative_to(root)) for file in root.rglob("*.py")])
        raise PatchError(f"the source has no file {name}." + (f" {hint}" if hint.startswith("Did") else ""))
    code, chosen = patch.code or "", ""
    if patch.function:
        file, _, chosen = (
            patch.function.rpartition(":") if ".py:" in patch.function else (patch.function, "", "")
        )
        code = read_text(Path(file))
    path.write_bytes(replace_function(path.read_bytes(), name, function, code, chosen))
