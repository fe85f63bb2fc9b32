"""Training. One step is a forward pass, a backward pass and the optimiser's update, on the next batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch

from ...worker.errors import BadInput, WorkloadError
from ...worker.leaves import leaves
from ...worker.phases import Stopwatch
from ...worker.references import load_function
from ...worker.workloads.base import Request, Workload
from ...worker.workloads.pretrained import Pretrained
from ...worker.workloads.rows import OTHER_TEXT, Rows

_BATCHES = 4
_PARTS = ("model", "optimizer", "loss", "batches")
_PREDICT_TOKENS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_CLASSIFY = ("ForSequenceClassification", "ForImageClassification")


class _Parts(NamedTuple):
    model: Any
    optimizer: Any
    loss: Callable[[Any, Any], torch.Tensor]
    batches: Sequence[Any]
    items: dict[str, float]
    notes: list[str]


def build(request: Request) -> Workload:
    parts = _own(request) if request.settings.get("factory") else _from_hub(request)
    model, watch, batches = parts.model, Stopwatch(request.device), cycle(parts.batches)
    notes = parts.notes
    if request.rank.count > 1 and not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = torch.nn.parallel.DistributedDataParallel(model)
        notes = [*notes, "The ranks average their gradients with DistributedDataParallel."]

    def step() -> object:
        with watch.step("forward"):
            loss = parts.loss(model, next(batches))
            watch.switch("backward")
            loss.backward()
            watch.switch("optimizer")
            parts.optimizer.step()
            parts.optimizer.zero_grad()
        return {"loss": loss.detach()}

    return Workload(
        new_stepper=lambda: step,
        probe=step,
        module=parts.model,
        metrics=watch.metrics,
        items=parts.items,
        may_train=True,
        notes=notes,
    )


def _own(request: Request) -> _Parts:
    factory = request.settings["factory"]
    built = load_function(factory)(request.device, **request.params)
    lacking = [name for name in _PARTS if not isinstance(built, Mapping) or built.get(name) is None]
    if lacking:
        raise WorkloadError(f"{factory} must return a dict with {', '.join(_PARTS)}; it gave no {lacking[0]}")
    batches = built["batches"]
    if not (isinstance(batches, list | tuple) and batches):
        raise WorkloadError(
            f"{factory}: batches must be a list of one or more batches, already on the device"
        )
    sizes = [
        next((len(leaf) for _, leaf in leaves(batch) if torch.is_tensor(leaf) and leaf.dim()), 0)
        for batch in batches
    ]
    samples = built.get("samples_per_step") or sum(sizes) / len(sizes)
    items = {"samples": samples} if samples else {}
    return _Parts(built["model"], built["optimizer"], built["loss"], batches, items, [])


def _from_hub(request: Request) -> _Parts:
    source, params = Pretrained(request), request.params
    name, reads = source.kind.__name__, getattr(source.kind, "main_input_name", None)
    if not (name.endswith(_PREDICT_TOKENS + _CLASSIFY) and reads in ("input_ids", "pixel_values")):
        raise BadInput(
            f"workload.model: kind train knows no loss for a {name}. Give a factory with a loss of your own."
        )
    rows = Rows.of(request, params["batch"])
    generator = torch.Generator().manual_seed(params["seed"] + request.rank.number)
    batches = (_texts if reads == "input_ids" else _images)(source, params, rows.distinct, generator)
    for batch in batches:
        classes = torch.randint(source.config.num_labels, (rows.distinct,), generator=generator)
        batch["labels"] = classes if name.endswith(_CLASSIFY) else batch["input_ids"]
    model = source.load().train()
    if not params["dropout"]:
        _turn_dropout_off(model)
    options = (
        {"use_cache": False} if name.endswith(_PREDICT_TOKENS) and hasattr(model.config, "use_cache") else {}
    )

    def on_device(tensor: torch.Tensor) -> Any:
        return rows.filled(tensor).to(request.device, model.dtype if tensor.is_floating_point() else None)

    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[params["optimizer"]]
    tokens = {"tokens": rows.batch * params["tokens"]} if reads == "input_ids" else {}
    note = f"A step trains {name} with {kind.__name__} on one of {_BATCHES} batches, which are taken in turn."
    return _Parts(
        model,
        kind(model.parameters(), lr=params["learning_rate"]),
        lambda called, batch: called(**batch, **options).loss,
        [{key: on_device(value) for key, value in batch.items()} for batch in batches],
        {**tokens, "samples": rows.batch},
        [note, *source.notes],
    )


def _texts(source: Pretrained, params: dict[str, Any], rows: int, generator: Any) -> list[dict[str, Any]]:
    tokenizer, length = source.tokenizer(), params["tokens"]
    if length > (limit := source.most_tokens(tokenizer)):
        raise BadInput(f"workload.params.tokens is {length:,}, but the model's length is {limit:,} tokens.")
    ids = torch.tensor(tokenizer(f"{params['text']} {OTHER_TEXT}", verbose=False)["input_ids"])
    starts = torch.randint(len(ids), (_BATCHES, rows, 1), generator=generator)
    return [{"input_ids": ids[(start + torch.arange(length)) % len(ids)]} for start in starts]


def _images(source: Pretrained, params: dict[str, Any], rows: int, generator: Any) -> list[dict[str, Any]]:
    size = getattr(source.config, "image_size", 224)
    shape = (rows, getattr(source.config, "num_channels", 3), size, size)
    return [{"pixel_values": torch.randn(shape, generator=generator)} for _ in range(_BATCHES)]


def _turn_dropout_off(model: Any) -> None:
    """Sets every dropout's probability to 0. Attention layers keep theirs as a plain number."""
    for layer in model.modules():
        for name, value in vars(layer).items():
            is_probability = name == "p" if "Dropout" in type(layer).__name__ else "drop" in name
            if is_probability and isinstance(value, float):
                vars(layer)[name] = 0.0
