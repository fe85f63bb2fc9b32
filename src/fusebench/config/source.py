"""A git repository that the workload's code comes from, and changes to it."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import InputPath, Model, Text, existing_path, problem
from fusebench.config.command import CommandLine, config_folder


def is_remote(url: str) -> bool:
    """Tell a remote by git's rule: a scheme, or a colon before the first slash as in `git@host:path`."""
    return bool(re.match(r"[^/]+:", url))


def _location(url: str, info: ValidationInfo) -> str:
    url = url.strip()
    if not url or url.startswith("-") or not url.isprintable():
        raise problem("expected a repository's URL or a local path.")
    if re.match(r"\w+://[^/@]*:[^/@]*@", url):
        raise problem("a password in the URL would be stored with every run. Use a git credential helper.")
    return url if is_remote(url) else existing_path(url, info)


def _ref(ref: str) -> str:
    ref = ref.strip()
    if not ref or ref.startswith("-") or not ref.isprintable() or re.search(r"[ :*?\[\\]|\.\.", ref):
        raise problem(f"'{ref}' is not a commit hash, tag or branch.")
    return ref


def _target(target: str) -> str:
    path = PurePosixPath(target.partition(":")[0])
    if path.is_absolute() or {"..", ".git"} & set(path.parts) or "\0" in target:
        raise problem(f"'{target}' must be a path inside the repository, starting at its top folder.")
    return target


def _function(reference: str, info: ValidationInfo) -> str:
    file, colon, name = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
    return existing_path(file, info) + colon + name


def _from_config(command: list[str], info: ValidationInfo) -> list[str]:
    return [word.replace("{config}", config_folder(info) or str(Path.cwd())) for word in command]


Location = Annotated[Text, AfterValidator(_location)]
Ref = Annotated[Text, AfterValidator(_ref)]


class Patch(Model):
    diff: InputPath | None = None
    """A unified diff, as `git diff` or `diff -u` writes it."""
    overlay: InputPath | None = None
    """A file or folder that is copied over the source, at `target`."""
    function: Annotated[Text, AfterValidator(_function)] | None = None
    """`fast.py` or `fast.py:name`: a function that takes the place of `target`."""
    code: str | None = None
    """The text of a function that takes the place of `target`."""
    target: Annotated[Text, AfterValidator(_target)] | None = None
    """A path in the repository for an overlay; `path/file.py:Class.method` for a function."""

    @model_validator(mode="after")
    def _check_kind(self) -> "Patch":
        given = [key for key in ("diff", "overlay", "function", "code") if getattr(self, key)]
        if len(given) != 1:
            raise problem("a patch needs exactly one of diff, overlay, function and code.")
        if self.diff and self.target:
            raise problem("a diff names its own files. Remove this key.", "target")
        if (self.function or self.code) and not re.fullmatch(r".+\.py:\w+(\.\w+)*", self.target or ""):
            raise problem("name the function to replace, such as pkg/norms.py:RMSNorm.forward.", "target")
        return self


def _long_forms(items: Any) -> Any:
    """Read a file's name alone as a diff, and one patch alone as a list of it."""
    listed = items if isinstance(items, list | tuple) else [items]
    return [{"diff": item} if isinstance(item, str) else item for item in listed]


Patches = Annotated[list[Patch], BeforeValidator(_long_forms)]


class Source(Model):
    url: Location
    """The repository's URL or local path."""
    ref: Ref = "HEAD"
    """A full or short commit hash, a tag or a branch."""
    mirrors: list[Location] = Field(default_factory=list)
    """Copies of the repository, tried in order when `url` fails."""
    patches: Patches = Field(default_factory=list)
    """Changes that both sides get."""
    build: Annotated[CommandLine, AfterValidator(_from_config)] | None = None
    """A command that is run in each checkout, after its patches. {python} and {config} are filled in."""
    build_s: float = Field(3600, gt=0)
    """The longest that one build may take."""
    timeout_s: float = Field(900, gt=0)
    """The longest that one attempt to download may take."""
    retries: int = Field(2, ge=0, le=20)
    """Further rounds through `url` and `mirrors` after a network failure."""
