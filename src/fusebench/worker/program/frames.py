"""Reading a program's stack: what it is busy with, and what it calls a model."""

import os
import sys
import sysconfig
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, ModuleType

_EVERY_S = 0.02
_NOT_OWN = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep, "<")
_LOADERS = {
    "from_pretrained",
    "from_single_file",
    "load_state_dict",
    "load_file",
    "hf_hub_download",
    "_apply",
}
_LOADING_FILES = ("torch/serialization.py", "torch/hub.py", "torch/jit/_serialization.py")
_MOST_ATTRIBUTES = 3
_MOST_OBJECTS = 20_000


@cache
def is_own(file: str) -> bool:
    """Tell whether a file is the program's, and no library's."""
    return not (file.startswith(_NOT_OWN) or "/site-packages/" in file or "/dist-packages/" in file)


def _is_own_frame(frame: FrameType) -> bool:
    """Code that was given with -c has no file."""
    file = frame.f_code.co_filename
    return is_own(file) or (file == "<string>" and frame.f_globals.get("__name__") == "__main__")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class StackSampler:
    """Looks at the main thread fifty times a second, so that no import or loader need be wrapped."""

    def __init__(self, is_elsewhere: Callable[[], bool]) -> None:
        self.importing_s = self.loading_s = 0.0
        self.lines: Counter[str] = Counter()
        self.constructors: set[CodeType] = set()
        """Time in these counts as loading."""
        self.last_seen_s = time.perf_counter()
        """When the main thread was last seen running. Handlers at exit come after that."""
        self._is_elsewhere = is_elsewhere
        threading.Thread(target=self._run, name="fusebench", daemon=True).start()

    def _run(self) -> None:
        main = threading.main_thread()
        while main.is_alive():
            time.sleep(_EVERY_S)
            before_s, self.last_seen_s = self.last_seen_s, time.perf_counter()
            if not self._is_elsewhere():
                self._count(sys._current_frames().get(main.ident or 0), self.last_seen_s - before_s)

    def _count(self, innermost: FrameType | None, seconds: float) -> None:
        for frame in _stack(innermost):
            code = frame.f_code
            if code.co_filename.startswith("<frozen importlib"):
                self.importing_s += seconds
            elif (
                code in self.constructors
                or code.co_name in _LOADERS
                or code.co_filename.endswith(_LOADING_FILES)
            ):
                self.loading_s += seconds
            elif is_own(code.co_filename):
                self.lines[_place(frame)] += seconds  # type: ignore[assignment]
            else:
                continue
            return


def whereabouts(model: object) -> tuple[str | None, str | None]:
    """Return an expression that the running program has for a model, and the line where it holds."""
    frames = [frame for frame in _stack(sys._getframe()) if _is_own_frame(frame)]
    for frame in reversed(frames):
        if expression := _search(model, {**frame.f_globals, **frame.f_locals}):
            return expression, _place(frame)
    return None, _place(frames[0]) if frames else None


def _search(wanted: object, variables: Mapping[str, object]) -> str | None:
    level = [(name, value) for name, value in variables.items() if name.isidentifier() and name[:2] != "__"]
    for _ in range(_MOST_ATTRIBUTES):
        if found := [name for name, value in level if value is wanted]:
            return found[0]
        level = list(islice((part for named in level for part in _parts(*named)), _MOST_OBJECTS))
    return None


def _parts(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield what an object holds. No property is read, since that could run the program's code."""
    if type(value) is dict:
        keys = (key for key in islice(value, 100) if isinstance(key, str) and key.isidentifier())
        yield from ((f"{name}[{key!r}]", value[key]) for key in keys)
    elif type(value) is list or type(value) is tuple:
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value[:100]))
    elif not issubclass(type(value), type | ModuleType):
        try:
            held = dict(object.__getattribute__(value, "__dict__"))
        except (AttributeError, TypeError):
            return
        layers = held.get("_modules")
        for key, item in (held | (layers if isinstance(layers, dict) else {})).items():
            if str(key).isdecimal():
                yield f"{name}[{key}]", item
            elif str(key).isidentifier() and key != "_modules":
                yield f"{name}.{key}", item
