"""From final latents to mp4 files, with upstream's VAE. It is on the device only meanwhile."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...worker.errors import WorkloadError
from .imports import Upstream, import_vae, require
from .model import read_weights, release_memory


def video_writer(
    upstream: Upstream, config: Any, params: dict[str, Any], device: str
) -> Callable[[object, Path], list[str]]:
    """Returns the function that saves a video. A missing package or file is found now, before sampling."""
    imageio = require("imageio.v2")
    require("imageio_ffmpeg")
    module = import_vae()
    dtype = upstream.model_tools.get_weight_dtype(config.vae.weight_dtype)
    load = partial(_load_vae, module, params["vae"], config.vae.vae_latent_dim, dtype)
    load("cpu")

    @torch.no_grad()
    def write(latents: object, folder: Path) -> list[str]:
        folder.mkdir(parents=True, exist_ok=True)
        release_memory(device)
        vae = load(device)
        names = []
        for index, latent in enumerate(torch.as_tensor(latents)):
            (video,) = vae.decode(latent[None].to(device, dtype))
            frames = (127.5 * video + 127.5).clamp(0, 255).permute(1, 2, 3, 0).to("cpu", torch.uint8)
            del video
            names.append(f"sample-{index:03}.mp4")
            with imageio.get_writer(
                folder / names[-1], fps=params["fps"], codec="libx264", quality=8
            ) as writer:
                for frame in frames.numpy():
                    writer.append_data(frame)
        del vae
        release_memory(device)
        return names

    return write


def _load_vae(module: Any, path: str, channels: int, dtype: torch.dtype, device: str) -> Any:
    weights = read_weights(path)
    first = weights.get("encoder.conv1.weight")
    if first is None:
        raise WorkloadError(f"{path} is not a Wan VAE: it has no encoder.conv1.weight.")
    # Upstream fixes the width at the released file's; any other file tells its own.
    sized = partial(module._video_vae, dim=len(first))
    with mock.patch.multiple(module, find_model=lambda _: weights, _video_vae=sized):
        try:
            return module.WanVAE(z_dim=channels, vae_pth=path, dtype=dtype, device=device)
        except RuntimeError as error:
            if "state_dict" not in str(error):
                raise
            raise WorkloadError(f"{path} does not fit the VAE: {str(error)[:500]}") from None
