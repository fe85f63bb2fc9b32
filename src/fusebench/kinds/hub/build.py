"""A pretrained transformers model. One step is one forward pass on a fixed input."""

from typing import Any

import torch

from ...worker.errors import WorkloadError
from ...worker.workloads.base import Inputs, Request, Workload
from ...worker.workloads.pretrained import Pretrained
from ...worker.workloads.rows import OTHER_TEXT, Rows

Batch = dict[str, torch.Tensor]


def build(request: Request) -> Workload:
    source, params = Pretrained(request), request.params
    model, rows = source.load(), Rows.of(request, params["batch"])

    def on_device(batch: Batch) -> Batch:
        return {key: value.to(request.device, copy=True) for key, value in batch.items()}

    *alike, other = _batches(model, source, params | {"batch": rows.distinct})
    timed, *further = ({key: rows.filled(value) for key, value in batch.items()} for batch in alike)
    inputs = Inputs([on_device(timed), *further, other], other_shapes=1, fresh=on_device)
    options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}

    @torch.no_grad()
    def step() -> object:
        output = model(**inputs.now, **options)[0]
        if rows.distinct < rows.batch and inputs.chosen < len(alike):
            output = output[: rows.distinct]
        if inputs.chosen and "input_ids" in inputs.now and "decoder_input_ids" not in inputs.now:
            # What a model gives for padding means nothing.
            mask = inputs.now["attention_mask"][: len(output)]
            return output[mask.bool()] if output.shape[:2] == mask.shape else output
        return output

    notes = [f"Pretrained weights. A step is one forward pass of {type(model).__name__}."]
    return Workload(
        new_stepper=lambda: step,
        probe=step,
        module=model,
        items={"samples": rows.batch},
        inputs=inputs,
        notes=[*notes, *source.notes],
    )


def _batches(model: Any, source: Pretrained, params: dict[str, Any]) -> list[Batch]:
    """Returns the batch that is timed, two others of its shape, and one of another shape."""
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        shape = (params["batch"], getattr(model.config, "num_channels", 3), size, size)
        generator = torch.Generator().manual_seed(params["seed"])
        drawn = ((1, shape), (1, shape), (2, shape), (1, (2 if params["batch"] != 2 else 3, *shape[1:])))
        return [
            {"pixel_values": scale * torch.randn(drawn_shape, generator=generator).to(model.dtype)}
            for scale, drawn_shape in drawn
        ]
    if model.main_input_name != "input_ids":
        raise WorkloadError(
            f"{type(model).__name__} takes {model.main_input_name}, and kind hub feeds only text and images. "
            "Use kind python"
        )
    tokenizer = source.tokenizer()
    ids, other = (tokenizer(text)["input_ids"] for text in (params["text"], OTHER_TEXT))
    if not ids:
        raise WorkloadError("workload.params.text gives no tokens")
    batch, length = params["batch"], params["tokens"]
    longer = min(2 * length + 1, max(length, getattr(model.config, "max_position_embeddings", 1 << 30) - 2))
    tokens = torch.tensor((ids * length)[:length]).repeat(batch, 1)
    batches = [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "decoder_input_ids": tokens}]
    shapes = ((batch, length), (batch, length), (2 if batch != 2 else 3, longer))
    for number, (rows, count) in enumerate(shapes):
        # Every row differs, and one is padded, so that mixed-up rows and a dropped mask show.
        starts = torch.arange(rows)[:, None] + 7 * number
        tokens = torch.tensor(other + ids)[(starts + torch.arange(count)) % len(other + ids)]
        mask = torch.ones_like(tokens)
        mask[number % rows, count - count // (3 + number) :] = 0
        batches.append({"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": tokens.flip(1)})
    if not model.config.is_encoder_decoder:
        for inputs in batches:
            del inputs["decoder_input_ids"]
    return batches
