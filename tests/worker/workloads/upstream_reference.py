"""Makes tiny weights with upstream's classes, then runs upstream's own inference script on them, unchanged.

Usage: python upstream_reference.py TREE FLAG...   (in a folder that holds the text encoder)
It shares no code with the driver. Packages that are absent here are replaced by the few lines below.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

# What these import probes for packages, so it comes before any of them is replaced.
from diffusers import AutoencoderDC, AutoencoderKL  # isort: skip  # noqa: F401
from diffusers.pipelines.stable_diffusion_3 import pipeline_stable_diffusion_3  # isort: skip  # noqa: F401

TREE, *FLAGS = sys.argv[1:]
NEVER_CALLED = ("accelerate", "ftfy", "mmcv", "omegaconf", "qwen_vl_utils", "timm", "torchvision")


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    names = tuple(name for name in NEVER_CALLED if not importlib.util.find_spec(name))

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.names or name.endswith("triton_rms_norm"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name.startswith("Triton") else mock.MagicMock()

        module.__getattr__ = anything


class Registry(dict):
    def __init__(self, name):
        super().__init__()

    def register_module(self):
        return lambda factory: self.setdefault(factory.__name__, factory)

    def build(self, config, default_args):
        return self[config["type"]](**default_args)


class Mlp(nn.Sequential):
    def __init__(self, in_features, hidden_features, out_features, act_layer, drop):
        super().__init__()
        self.fc1 = nn.Linear(in_features, hidden_features)
        self.act = act_layer()
        self.fc2 = nn.Linear(hidden_features, out_features)


class Attention(nn.Module):
    def __init__(self, dim, num_heads, qkv_bias):
        super().__init__()
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)


class Accelerator:
    """With mixed precision, `prepare` puts a model under autocast and widens its output to fp32."""

    device = torch.device("cpu")

    def __init__(self, mixed_precision):
        assert mixed_precision == "bf16"

    def prepare(self, loader, model, encoder):
        low = torch.autocast("cpu", torch.bfloat16)
        denoise, encode = low(model.forward), low(encoder.forward)
        model.forward = lambda *args, **kwargs: denoise(*args, **kwargs).float()
        encoder.forward = lambda *args: (encode(*args)[0].float(),)
        return loader, model, encoder


def supply_absent_packages():
    for name in ("AutoModelForCausalLM", "CLIPVisionModel", "SiglipVisionModel", "T5EncoderModel"):
        getattr(transformers, name)
    transformers.AutoModelForCausalLM.from_pretrained("Efficient-Large-Model/gemma-2-2b-it")
    getattr(transformers, "Qwen2_5_VLForConditionalGeneration")  # noqa: B009
    sys.meta_path.insert(0, Absent())
    # Where triton is installed, upstream imports kernels that need a GPU.
    importlib.import_module("torch._dynamo")
    real = importlib.util.find_spec
    importlib.util.find_spec = lambda name, *rest: None if name == "triton" else real(name, *rest)
    supplied = {
        "accelerate": {"Accelerator": Accelerator},
        "mmcv": {"Registry": Registry},
        "mmcv.runner": {"get_dist_info": lambda: (0, 1)},
        "mmcv.utils.logging": {"logger_initialized": {}},
        "timm.models.vision_transformer": {"Mlp": Mlp, "Attention": Attention},
    }
    for name, members in supplied.items():
        if name.partition(".")[0] in Absent.names:
            vars(importlib.import_module(name)).update(members)


def make_weights():
    import pyrallis
    from diffusion.model.builder import MODELS
    from diffusion.model.nets import SanaMSVideo
    from diffusion.model.wan import vae
    from diffusion.utils.config import SanaVideoConfig, model_video_init_config

    @MODELS.register_module()
    def Tiny(**keywords):
        return SanaMSVideo(depth=2, hidden_size=224, patch_size=(1, 2, 2), num_heads=2, **keywords)

    with Path(FLAGS[FLAGS.index("--config") + 1]).open() as file:
        config = pyrallis.load(SanaVideoConfig, file)
    config.text_encoder.caption_channels = 32
    torch.manual_seed(0)
    model = Tiny(**model_video_init_config(config, latent_size=60))
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    torch.save({"state_dict": model.state_dict()}, "checkpoint.pth")
    shape = {"dim": 8, "z_dim": 16, "temperal_downsample": [False, True, True]}
    torch.save(vae.WanVAE_(**shape).state_dict(), "vae.pth")
    vae._video_vae = partial(vae._video_vae, dim=8)


def run_script():
    from diffusion.model import builder

    tokenizer = type(transformers.AutoTokenizer.from_pretrained("Efficient-Large-Model/gemma-2-2b-it"))
    sys.argv = ["inference", *FLAGS]
    with (
        mock.patch.object(builder, "vae_decode", wraps=builder.vae_decode) as decode,
        mock.patch.object(tokenizer, "__call__", autospec=True, side_effect=tokenizer.__call__) as tokenize,
    ):
        runpy.run_path(f"{TREE}/inference_video_scripts/inference_sana_video.py", run_name="__main__")
    texts = [call.args[1] for call in tokenize.call_args_list]
    Path("texts.json").write_text(json.dumps([text if isinstance(text, str) else text[0] for text in texts]))
    torch.save(torch.cat([call.args[2] for call in decode.call_args_list]), "latents.pt")


if __name__ == "__main__":
    sys.path.insert(0, TREE)
    supply_absent_packages()
    make_weights()
    run_script()
