"""Importing Sana's model, solver and VAE from a workspace, without the rest of its repository.

Its packages import all that training needs: datasets, torchvision, mmcv, timm and triton kernels. Sampling
uses a registry and two small layers of those, which are supplied here, so that nothing needs compiling.
"""

import importlib
import importlib.machinery
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ...worker.errors import WorkloadError

# Their `__init__` files import what is not needed; the modules inside them are imported as usual.
_SKIPPED_PACKAGES = ("diffusion", "diffusion.data", "diffusion.data.datasets", "diffusion.model.wan")


@dataclass(frozen=True)
class Upstream:
    """The modules of one workspace."""

    root: Path
    factories: Mapping[str, Any]
    blocks: Any
    configs: Any
    model_tools: Any
    sizes: Any
    solver: Any


class _Registry(dict[str, Any]):
    def register_module(self) -> Callable[[Any], Any]:
        def register(factory: Any) -> Any:
            self[factory.__name__] = factory
            return factory

        return register


class _Mlp(nn.Module):
    """timm's `Mlp` in evaluation mode, with the same parameter names."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        act_layer: Callable[[], nn.Module] = nn.GELU,
        bias: bool = True,
        drop: float = 0.0,
    ) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, hidden_features or in_features, bias=bias)
        self.act = act_layer()
        self.drop1 = self.drop2 = nn.Identity()
        self.fc2 = nn.Linear(hidden_features or in_features, out_features or in_features, bias=bias)

    def forward(self, x: torch.Tensor) -> Any:
        return self.fc2(self.act(self.fc1(x)))


class _Attention(nn.Module):
    """The layers that Sana's attention classes inherit from timm's. Each has its own `forward`."""

    def __init__(self, dim: int, num_heads: int = 8, qkv_bias: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.scale = (dim // num_heads) ** -0.5
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)
        self.attn_drop = self.proj_drop = nn.Dropout(0.0)


def _module(name: str, folder: Path | None = None, **members: object) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    module.__path__ = [str(folder)] if folder else []
    vars(module).update(members)
    return module


def _training_packages() -> dict[str, ModuleType]:
    """Returns stand-ins for the parts of mmcv and timm that sampling uses."""
    members: dict[str, dict[str, Any]] = {
        "mmcv": {},
        "mmcv.runner": {"get_dist_info": lambda: (0, 1)},
        "mmcv.utils": {},
        "mmcv.utils.logging": {"logger_initialized": {}},
        # No "timm" itself, or transformers would take it for installed.
        "timm.models.layers": {"DropPath": nn.Identity},
        "timm.models.vision_transformer": {"Mlp": _Mlp, "Attention": _Attention},
    }
    return {name: _module(name, **own) for name, own in members.items()}


@contextmanager
def _standing_in(modules: Mapping[str, ModuleType | None]) -> Iterator[None]:
    """Installs the stand-ins for the block only, since other libraries probe for these packages."""
    table: dict[str, Any] = sys.modules
    before = {name: table[name] for name in modules if name in table}
    table.update(modules)
    try:
        yield
    finally:
        for name in modules:
            table.pop(name, None)
        table.update(before)


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "diffusion":
            raise WorkloadError(
                f"The source has no module {error.name}. This workload needs NVlabs/Sana, at a commit "
                "that has Sana-Video."
            ) from None
        raise WorkloadError(
            f"Sana needs the package '{error.name}', which {sys.executable} lacks. "
            "Install the extra: pip install '.[sana]' in fusebench's source folder."
        ) from None


def import_upstream(root: Path | None) -> Upstream:
    if root is None:
        raise WorkloadError("The kind sana-video-upstream needs a 'source' that names NVlabs/Sana.")
    os.environ.update(DISABLE_XFORMERS="1", DPM_TQDM="True", TOKENIZERS_PARALLELISM="false")
    # A second model in this process gets modules of its own.
    for name in [name for name in sys.modules if name.partition(".")[0] == "diffusion"]:
        del sys.modules[name]
    factories = _Registry()
    own = {name: _module(name, root.joinpath(*name.split("."))) for name in _SKIPPED_PACKAGES}
    own["diffusion.model.builder"] = _module("diffusion.model.builder", MODELS=factories)
    own["diffusion.model.wan.model"] = _module("diffusion.model.wan.model", BlockHook=object)
    sys.modules.update(own)
    for name, module in own.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(require(parent), child, module)
    # Upstream imports triton kernels wherever it finds triton, which on Ascend is another package.
    with _standing_in({"triton": None, "xformers": None, "importlib_metadata": importlib.metadata}):
        require("diffusion.utils.import_utils")
    with _standing_in(_training_packages()):
        require("diffusion.model.nets.sana_multi_scale_video")
        return Upstream(
            root,
            factories,
            blocks=require("diffusion.model.nets.sana_blocks"),
            configs=require("diffusion.utils.config"),
            model_tools=require("diffusion.model.utils"),
            sizes=require("diffusion.data.datasets.utils"),
            solver=require("diffusion.scheduler.dpm_solver"),
        )


def import_vae() -> Any:
    """Imports upstream's VAE module.

    The caller gives it a `find_model`, whose own module needs torchvision.
    """
    # omegaconf only fills in a dataclass's defaults there.
    defaults = SimpleNamespace(structured=lambda schema: schema(), to_object=lambda filled: filled)
    absent = {
        "omegaconf": _module("omegaconf", OmegaConf=defaults, MISSING="???"),
        "tools": _module("tools"),
        "tools.download": _module("tools.download", find_model=None),
    }
    with _standing_in(absent):
        return require("diffusion.model.wan.vae")
