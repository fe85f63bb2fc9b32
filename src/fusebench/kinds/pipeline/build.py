"""Any diffusers pipeline. One step is one whole call of it, from the prompt to the decoded output."""

import inspect
import sys
from fnmatch import fnmatchcase
from itertools import cycle
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from ...worker.errors import BadInput, WorkloadError
from ...worker.phases import Stopwatch
from ...worker.references import load_function
from ...worker.workloads.base import Inputs, Request, Workload
from ...worker.workloads.rows import OTHER_TEXT, Rows
from ...worker.workloads.weights import DTYPES

_DENOISERS = ("unet", "transformer", "prior", "decoder")
_BETWEEN = "other"
_MOST_PICTURES = 4
_BRIEF_STEPS = 4
_FOR_ANY_STEPS = {"guidance_scale", "negative_prompt", "eta", "num_frames", "frames", "output_type"}
_CALIBRATION_SEED = 2**31
_CALIBRATION_TEXT = "An old woman reads a letter in a market."
# The metrics and the gate must know of these.
_OWN_KEYS = {
    "num_inference_steps": "steps",
    "num_*_per_prompt": "batch",
    "batch_size": "batch",
    "prompt": "prompt",
}


def build(request: Request) -> Workload:
    params, pipeline, watch = request.params, _load(request), Stopwatch(request.device)
    components = {
        name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)
    }
    denoiser = next((name for name in _DENOISERS if name in components), None)
    module = _chosen(components, params["component"] or denoiser)
    for name, component in components.items():
        _time_component(watch, name, component)
    rows = Rows.of(request, params["batch"])
    takes = inspect.signature(pipeline.__call__).parameters
    arguments = _arguments(type(pipeline).__name__, takes, params)
    prompts = cycle([params["prompt"], OTHER_TEXT])
    inputs = Inputs(
        [(next(prompts), params["seed"] + at * rows.distinct) for at in range(1 + params["further_seeds"])]
    )

    def generate(prompt: str, seed: int, steps: int = params["steps"]) -> object:
        seeds = [seed + row % rows.distinct for row in range(rows.batch)]
        generators = [torch.Generator().manual_seed(row_seed) for row_seed in seeds]
        drawn = {"prompt": [prompt] * rows.batch, "batch_size": rows.batch}
        given: dict[str, Any] = {key: drawn[key] for key in drawn if key in takes}
        given |= (
            {"generator": generators if rows.batch > 1 else generators[0]} if "generator" in takes else {}
        )
        with watch.step(_BETWEEN):
            result = pipeline(**given | arguments | {"num_inference_steps": steps})
        name, decoded = next(iter(result.items()))
        # With `output_type: pt` or `latent` it is a tensor, which stays on its device.
        kept = decoded[: rows.distinct]
        return {name: kept if torch.is_tensor(kept) else np.asarray(kept)}

    def step() -> object:
        return generate(*inputs.now)

    def brief() -> object:
        prompt, seed = inputs.now
        return generate(prompt, seed, min(params["steps"], _BRIEF_STEPS))

    def calibration() -> None:
        generate(params["prompt"], _CALIBRATION_SEED)
        generate(_CALIBRATION_TEXT, _CALIBRATION_SEED + rows.distinct)

    def metrics() -> dict[str, float]:
        phases = watch.metrics()
        denoising_s = sum(
            phases.get(f"{name}_s", 0) for name in components if name.startswith(denoiser or ())
        )
        return phases | ({"denoising_step_s": denoising_s / params["steps"]} if denoising_s else {})

    note = f"A step is one call of {type(pipeline).__name__}, with {params['steps']} denoising steps."
    return Workload(
        new_stepper=lambda: step,
        probe=step,
        module=module,
        # Arguments such as `strength` or `timesteps` may need the number of steps that they were given with.
        brief=None if params["arguments"].keys() - _FOR_ANY_STEPS else brief,
        calibration=calibration,
        save_media=_save_pictures,
        metrics=metrics,
        items={"samples": rows.batch},
        inputs=inputs,
        notes=[f"{note} Optimisations change its {params['component'] or denoiser}."],
    )


def _load(request: Request) -> Any:
    dtype, factory = DTYPES[request.params["dtype"]], request.settings.get("factory")
    if factory:
        pipeline = load_function(factory)(request.device)
        if not isinstance(pipeline, DiffusionPipeline):
            raise WorkloadError(f"{factory} must return a diffusers pipeline, not {type(pipeline).__name__}")
        pipeline = pipeline if dtype == torch.float32 else pipeline.to(dtype=dtype)
    else:
        folder = request.settings["model"]
        if not Path(folder, "model_index.json").is_file():
            raise BadInput(
                f"workload.model: {folder} has no model_index.json, so it is no diffusers pipeline."
            )
        # Either release would ignore the other's name for it, and load fp32.
        key = "torch_dtype" if diffusers.__version__.startswith("0.") else "dtype"
        pipeline = DiffusionPipeline.from_pretrained(folder, **{key: dtype})
    if name := request.params["scheduler"]:
        pipeline.scheduler = _scheduler(pipeline, name)
    pipeline.set_progress_bar_config(disable=True)
    for owner in (pipeline, getattr(pipeline, "scheduler", None)):
        _draw_noise_in_fp32(vars(sys.modules.get(type(owner).__module__, sys)))
    return pipeline.to(request.device)


def _scheduler(pipeline: Any, name: str) -> Any:
    own = getattr(pipeline, "scheduler", None)
    known = {kind.__name__: kind for kind in getattr(own, "compatibles", ())}
    if own is None or name not in known:
        others = ", ".join(sorted(known)) or "no other"
        raise BadInput(f"workload.params.scheduler: {type(pipeline).__name__} takes {others}, not {name}.")
    return known[name].from_config(own.config)


def _draw_noise_in_fp32(names: dict[str, Any]) -> None:
    """Makes a module draw its noise in fp32, since one seed gives other noise in another type."""
    if draw := names.get("randn_tensor"):

        def randn_tensor(
            shape: Any, generator: Any = None, device: Any = None, dtype: Any = None, **rest: Any
        ) -> Any:
            return draw(shape, generator, device, torch.float32, **rest).to(dtype or torch.float32)

        names["randn_tensor"] = randn_tensor


def _chosen(components: dict[str, Any], name: str | None) -> Any:
    try:
        return torch.nn.ModuleDict(components).get_submodule(name or "?")
    except AttributeError:
        raise BadInput(f"workload.params.component: name one of {', '.join(components)}.") from None


def _arguments(pipeline: str, takes: Any, params: dict[str, Any]) -> dict[str, Any]:
    for key in params["arguments"]:
        if own := next((own for pattern, own in _OWN_KEYS.items() if fnmatchcase(key, pattern)), None):
            raise BadInput(f"workload.params.arguments: in place of {key}, set workload.params.{own}.")
    # Beside a list of prompts, diffusers wants lists.
    texts = {
        key: [value] * params["batch"]
        for key, value in params["arguments"].items()
        if "prompt" in key and isinstance(value, str)
    }
    sizes = {key: params[key] for key in ("height", "width") if params[key]}
    arguments: dict[str, Any] = {
        "num_inference_steps": params["steps"],
        **sizes,
        **params["arguments"],
        **texts,
    }
    if unknown := [key for key in arguments if key not in takes]:
        raise BadInput(f"workload.params: {pipeline} takes no {unknown[0]}. It takes {', '.join(takes)}.")
    if params["batch"] > 1 and not {"prompt", "batch_size"} & takes.keys():
        raise BadInput(f"workload.params.batch: {pipeline} takes neither prompts nor a batch_size.")
    return ({"output_type": "np"} if "output_type" in takes else {}) | arguments


def _time_component(watch: Stopwatch, name: str, component: torch.nn.Module) -> None:
    """Makes the component a phase. An autoencoder is called only through its encoder and its decoder."""
    opened: list[torch.nn.Module] = []

    def enter(module: torch.nn.Module, inputs: object) -> None:
        if watch.phase == _BETWEEN:
            opened.append(module)
            watch.switch(name)

    def leave(module: torch.nn.Module, inputs: object, output: object) -> None:
        if opened and opened[-1] is module:
            opened.pop()
            watch.switch(_BETWEEN)

    halves = [child for part, child in component.named_children() if part in ("encoder", "decoder")]
    for timed in halves if halves and hasattr(component, "decode") else [component]:
        timed.register_forward_pre_hook(enter)
        timed.register_forward_hook(leave, always_call=True)


def _save_pictures(output: Any, folder: Path) -> list[str]:
    """Saves the first images, or evenly spaced frames of the first video."""
    from PIL import Image

    (decoded,) = output.values()
    if torch.is_tensor(decoded) or decoded.ndim not in (4, 5) or decoded.shape[-1] not in (1, 3, 4):
        return []
    pictures, word = (decoded[0], "frame") if decoded.ndim == 5 else (decoded[:_MOST_PICTURES], "image")
    names = []
    for at in np.linspace(0, len(pictures) - 1, min(len(pictures), _MOST_PICTURES)).round().astype(int):
        pixels = (np.nan_to_num(pictures[at]).clip(0, 1) * 255).round().astype(np.uint8)
        names.append(f"{word}-{at + 1}.png")
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(folder / names[-1])
    return names
