"""A pretrained transformers model. One step is one forward pass on a fixed input."""

from typing import Any

import torch

from ..errors import WorkloadError
from .base import Request, Workload
from .weights import DTYPES


def build(request: Request) -> Workload:
    try:
        import transformers
    except ImportError:
        raise WorkloadError("a hub model needs transformers: install fusebench's `hub` extra") from None
    name, params = request.settings["model"], request.params
    config = transformers.AutoConfig.from_pretrained(name)
    # The class that the checkpoint was saved from, so that its head is measured too.
    saved_as = (config.architectures or ["AutoModel"])[0]
    model, loading = getattr(transformers, saved_as, transformers.AutoModel).from_pretrained(
        name, dtype=DTYPES[params["dtype"]], output_loading_info=True
    )
    model = model.to(request.device).eval()
    inputs = {key: value.to(request.device) for key, value in _inputs(model, name, params).items()}
    options = {"use_cache": False} if hasattr(config, "use_cache") else {}

    @torch.no_grad()
    def step() -> object:
        return model(**inputs, **options)[0]

    notes = [f"Pretrained weights. A step is one forward pass of {type(model).__name__}."]
    if loading["missing_keys"]:
        notes.append(f"{len(loading['missing_keys'])} tensors are not in the checkpoint and are random.")
    return Workload(new_stepper=lambda: step, probe=step, module=model, notes=notes)


def _inputs(model: Any, name: str, params: dict[str, Any]) -> dict[str, torch.Tensor]:
    from transformers import AutoTokenizer

    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        shape = (params["batch"], getattr(model.config, "num_channels", 3), size, size)
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(params["seed"]))
        return {"pixel_values": pixels.to(model.dtype)}
    if model.main_input_name != "input_ids":
        raise WorkloadError(
            f"{type(model).__name__} takes {model.main_input_name}, and kind hub feeds only text and images. "
            "Use kind python"
        )
    ids = AutoTokenizer.from_pretrained(name)(params["text"])["input_ids"]
    if not ids:
        raise WorkloadError("workload.params.text gives no tokens")
    tokens = torch.tensor((ids * params["tokens"])[: params["tokens"]]).repeat(params["batch"], 1)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs | {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else inputs
