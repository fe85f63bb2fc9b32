"""The parameters of Sana-Video as NVlabs/Sana itself implements it."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import (
    HUB_PREFIX,
    ONE_OR_MANY,
    Model,
    Text,
    absolute,
    checks_files,
    existing_path,
    problem,
)
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind

SOURCE_PREFIX = "source:"

_RELEASE = f"{HUB_PREFIX}Efficient-Large-Model/SANA-Video_2B_480p"


def _weights(address: str, info: ValidationInfo) -> str:
    if not address.startswith(HUB_PREFIX):
        return _local(address, info, f"A name on the hub starts with {HUB_PREFIX}")
    is_model = info.field_name == "text_encoder"
    if not re.fullmatch(r"hf://[\w.-]+/[\w.@-]+" + ("" if is_model else "/.+"), address) or "/../" in address:
        raise problem(
            f"expected a local path or {HUB_PREFIX}owner/name{'' if is_model else '/path/file.pth'}."
        )
    return address


def _file(name: str, info: ValidationInfo) -> str:
    if not name.startswith(SOURCE_PREFIX):
        return _local(name, info, f"A file of the repository starts with {SOURCE_PREFIX}")
    path = PurePosixPath(name.removeprefix(SOURCE_PREFIX))
    if path.is_absolute() or ".." in path.parts:
        raise problem(f"'{path}' must be a path inside the repository, starting at its top folder.")
    return name


def _local(name: str, info: ValidationInfo, otherwise: str) -> str:
    path = absolute(name, info)
    if checks_files(info) and not path.parent.exists() and not name.startswith(("/", "~", ".")):
        raise problem(f"{path} does not exist. {otherwise}")
    wants_folder = info.field_name == "text_encoder"
    if checks_files(info) and path.exists() and path.is_dir() != wants_folder:
        raise problem(f"{path} must be a {'folder' if wants_folder else 'file'}.")
    return existing_path(name, info)


Weights = Annotated[Text, Field(min_length=1), AfterValidator(_weights)]
File = Annotated[Text, Field(min_length=1), AfterValidator(_file)]
Texts = Annotated[list[Text], ONE_OR_MANY]


class UpstreamParams(Model):
    config: File = f"{SOURCE_PREFIX}configs/sana_video_config/Sana_2000M_480px_AdamW_fsdp.yaml"
    """Upstream's YAML config: a file of yours, or `source:PATH` for one in the repository."""
    checkpoint: Weights | None = f"{_RELEASE}/checkpoints/SANA_Video_2B_480p.pth"
    """A file or `hf://owner/name/path`. With null, every parameter is drawn from the seed."""
    ignore_keys: Texts = Field(default_factory=list)
    """Patterns of checkpoint keys that the model is allowed not to have."""
    text_encoder: Weights | None = f"{HUB_PREFIX}Efficient-Large-Model/gemma-2-2b-it"
    """A folder or `hf://owner/name`. With null, the prompts' embeddings are drawn from the seed."""
    vae: Weights | None = f"{_RELEASE}/vae/Wan2.1_VAE.pth"
    """A file or `hf://owner/name/path`. It is fetched and loaded only for `save_video`."""
    save_video: bool = False
    """Write an mp4 of each sample on each side."""
    fps: int = Field(16, ge=1)
    """Frames a second in the mp4."""
    prompts_file: File = f"{SOURCE_PREFIX}asset/samples/video_prompts_samples.txt"
    """One prompt a line: a file of yours, or `source:PATH`."""
    prompts: Texts = Field(default_factory=list)
    """Prompts to use in place of the file's."""
    samples: int = Field(1, ge=1)
    """How many of the prompts are used, from the first."""
    negative_prompt: Text | None = None
    """By default, that of upstream's inference script."""
    motion_score: int = 30
    """Appended to each prompt. With 0 or less, "low motion" is."""
    steps: int = Field(20, ge=2)
    """Denoising steps of one sample."""
    cfg_scale: float = Field(6, ge=1)
    """The strength of guidance. With 1 there is none, and the batch is not doubled."""
    flow_shift: float = Field(8, gt=0)
    """The shift of the flow-matching schedule."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Draws the noise, and whatever is not loaded."""
    fp32_attention: bool = False
    """Upstream's option of this name. It overrides the YAML."""
    npu_fixes: bool = True
    """Use a complex64 rotary table and a contiguous attention output, on any device."""
    dtype: Dtype | None = None
    """The model's precision. By default, the YAML's."""
    frames: int | None = Field(None, ge=1)
    """Frames of the video. By default, the YAML's."""
    height: int | None = Field(None, ge=16, multiple_of=16)
    """The video's height in pixels. By default, upstream's for the YAML's image size."""
    width: int | None = Field(None, ge=16, multiple_of=16)
    """The video's width in pixels. By default, upstream's for the YAML's image size."""
    depth: int | None = Field(None, ge=1)
    """Transformer blocks, in place of the model's 20."""
    heads: int | None = Field(None, ge=1)
    """Attention heads of the YAML's `linear_head_dim` each, in place of the model's 20."""
    text_tokens: int | None = Field(None, ge=2)
    """The prompt's length, in place of the YAML's 300."""
    text_dim: int | None = Field(None, ge=1)
    """The width of the prompt's embedding, in place of the YAML's 2304."""

    # The flags of upstream's inference script.
    misspellings: ClassVar[dict[str, str]] = {
        "model_path": "checkpoint",
        "txt_file": "prompts_file",
        "sample_nums": "samples",
        "num_frames": "frames",
        "skip_save": "save_video",
    }

    @model_validator(mode="after")
    def _check_video(self) -> "UpstreamParams":
        if self.save_video and not self.vae:
            raise problem("the mp4 needs a VAE. Set 'vae'.", "save_video")
        return self


class SanaVideoUpstream(Kind):
    params = UpstreamParams
    packages = ("torch", "transformers", "einops", "pyrallis", "termcolor", "pytz")
    extra = "sana"
    position = 2

    def weight_keys(self, params: Mapping[str, Any]) -> list[str]:
        keys = ["checkpoint", "text_encoder", *(["vae"] if params["save_video"] else [])]
        return [key for key in keys if params[key]]

    def for_prefetch(self, params: dict[str, Any]) -> dict[str, Any]:
        # Whoever downloads the checkpoint may want the mp4 later, when the network is gone.
        is_downloaded = (params["checkpoint"] or "").startswith(HUB_PREFIX)
        return params | {"save_video": True} if is_downloaded else params


KIND = SanaVideoUpstream()
