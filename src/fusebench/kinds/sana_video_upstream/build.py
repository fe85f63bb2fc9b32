"""Sana-Video from NVlabs/Sana's own classes and solver, one denoising step a call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch

from ...worker.errors import WorkloadError
from ...worker.workloads.base import Call, Inputs, Request, Workload
from .imports import Upstream, import_upstream
from .model import (
    apply_npu_fixes,
    empty_model,
    load_weights,
    mixed_precision,
    read_config,
    read_weights,
    seeded_weights,
)
from .prompts import Embeddings, encoded_once, seeded_embeddings, word_prompts
from .video import video_writer

_ORDER = 2
_SPACING = "time_uniform_flow"
# Neither end of the schedule, where the output says little about the prompt or the noise.
_PROBE_TIMESTEPS = (500.0, 800.0)


@dataclass(frozen=True)
class _Sample:
    noise: torch.Tensor
    condition: torch.Tensor
    negative: torch.Tensor
    model_kwargs: dict[str, Any]


class _Sampler:
    def __init__(
        self,
        upstream: Upstream,
        model: Any,
        samples: list[_Sample],
        params: dict[str, Any],
        dtype: torch.dtype,
    ) -> None:
        self.upstream = upstream
        self.model = model
        self.samples = samples
        self.params = params
        self.dtype = dtype
        self.inputs = Inputs(_PROBE_TIMESTEPS)

    def predict(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with mixed_precision(str(x.device), self.dtype):
            return self.model(x, *args, **kwargs).float()

    def solver(self, sample: _Sample) -> Any:
        failures: list[BaseException] = []

        def predict(*args: Any, **kwargs: Any) -> Any:
            # The solver answers any exception by calling again and taking part of the result.
            if failures:
                raise failures.pop()
            try:
                return self.predict(*args, **kwargs)
            except BaseException as error:
                failures.append(error)
                raise

        return self.upstream.solver.DPMS(
            predict,
            condition=sample.condition,
            uncondition=sample.negative,
            cfg_scale=self.params["cfg_scale"],
            model_type="flow",
            guidance_type="classifier-free",
            schedule="FLOW",
            model_kwargs=sample.model_kwargs,
        )

    def steps(self, sample: _Sample, solver: Any) -> Iterator[torch.Tensor]:
        """Runs the solver's `sample`, and pauses after each model call and the update that follows it."""
        count, schedule, x = self.params["steps"], solver.noise_schedule, sample.noise
        times = solver.get_time_steps(
            _SPACING, schedule.T, 1 / schedule.total_N, count, x.device, shift=self.params["flow_shift"]
        )
        outputs: list[torch.Tensor] = []
        for step in range(count):
            outputs = [*outputs[-1:], solver.model_fn(x, times[step])]
            earlier = [times[at] for at in range(step + 1 - len(outputs), step + 1)]
            order = 1 if step in (0, count - 1) else _ORDER
            x = solver.multistep_dpm_solver_update(x, outputs, earlier, times[step + 1], order)
            yield x

    def new_stepper(self) -> Call:
        solvers = [(sample, self.solver(sample)) for sample in self.samples]
        endless = (x for sample, solver in cycle(solvers) for x in self.steps(sample, solver))
        return torch.no_grad()(lambda: next(endless))

    @torch.no_grad()
    def probe(self) -> Any:
        sample = self.samples[0]
        if self.inputs.chosen:
            # Another noise and prompt, which need no encoder.
            sample = replace(sample, noise=sample.noise.flip(1), condition=sample.condition.flip(-1))
        guided = self.params["cfg_scale"] > 1
        text = torch.cat([sample.negative, sample.condition]) if guided else sample.condition
        timesteps = torch.full((len(text),), self.inputs.now, device=text.device)
        return self.predict(torch.cat([sample.noise] * len(text)), timesteps, text, **sample.model_kwargs)

    @torch.no_grad()
    def calibration(self) -> None:
        sample = replace(self.samples[0], noise=self.samples[0].noise.flip(-1))
        for _ in self.steps(sample, self.solver(sample)):
            pass

    @torch.no_grad()
    def final(self) -> torch.Tensor:
        options = {"steps": self.params["steps"], "flow_shift": self.params["flow_shift"]}
        latents = [
            self.solver(sample).sample(
                sample.noise, order=_ORDER, skip_type=_SPACING, method="multistep", **options
            )
            for sample in self.samples
        ]
        return torch.cat(latents)


def build(request: Request) -> Workload:
    params, device = request.params, request.device
    upstream = import_upstream(request.workspace)
    config = read_config(upstream, params)
    dtype = upstream.model_tools.get_weight_dtype(config.model.mixed_precision)
    save_media = video_writer(upstream, config, params, device) if params["save_video"] else None

    model = empty_model(upstream, config, params)
    checkpoint = params["checkpoint"]
    weights = read_weights(checkpoint) if checkpoint else seeded_weights(model, params["seed"])
    load_weights(model, weights, dtype, checkpoint or "The seeded state", params["ignore_keys"])
    del weights
    if params["npu_fixes"]:
        apply_npu_fixes(upstream, model)

    # The encoder has left the device before the model goes there.
    embeddings = _embeddings(upstream, config, request, dtype)
    samples = _samples(upstream, config, embeddings, params, device)
    sampler = _Sampler(upstream, model.to(device), samples, params, dtype)
    return Workload(
        new_stepper=sampler.new_stepper,
        probe=sampler.probe,
        module=model,
        inputs=sampler.inputs,
        final=sampler.final,
        calibration=sampler.calibration,
        save_media=save_media,
        steps_per_sample=params["steps"],
        notes=_notes(sampler),
    )


def _embeddings(upstream: Upstream, config: Any, request: Request, dtype: torch.dtype) -> Embeddings:
    prompts = word_prompts(upstream, config, request.params)
    width, encoder = config.text_encoder.caption_channels, request.params["text_encoder"]
    if not encoder:
        return seeded_embeddings(prompts, width, request.params["seed"])
    embeddings = encoded_once(prompts, encoder, request.device, dtype, request.scratch)
    if embeddings.values.shape[-1] != width:
        raise WorkloadError(
            f"{encoder} gives {embeddings.values.shape[-1]} values a token; the model takes {width}."
        )
    return embeddings


def _samples(
    upstream: Upstream, config: Any, embeddings: Embeddings, params: dict[str, Any], device: str
) -> list[_Sample]:
    height, width = params["height"], params["width"]
    if not (height and width):
        sizes = getattr(upstream.sizes, f"ASPECT_RATIO_VIDEO_{config.model.image_size}_TEST", None)
        if not sizes:
            raise WorkloadError(
                f"Upstream has no video size for {config.model.image_size}. Set height and width."
            )
        usual = next(iter(sizes.values()))
        height, width = height or int(usual[0]), width or int(usual[1])
    frames = (config.data.num_frames - 1) // config.vae.vae_stride[0] + 1
    scale = config.vae.vae_downsample_rate
    shape = (1, config.vae.vae_latent_dim, frames, height // scale, width // scale)
    # On the device and in this order, as upstream draws it: the same seed gives the same video.
    generator = torch.Generator(device=device).manual_seed(params["seed"])
    values, size = embeddings.values.to(device), torch.tensor([[height, width]], device=device).float()
    return [
        _Sample(
            noise=torch.randn(shape, device=device, generator=generator),
            condition=values[row, None, None],
            negative=values[0, None, None],
            model_kwargs={
                "data_info": {"img_hw": size},
                "mask": embeddings.masks[[0, row] if params["cfg_scale"] > 1 else [row]].to(device),
            },
        )
        for row in range(1, len(values))
    ]


def _notes(sampler: _Sampler) -> list[str]:
    params = sampler.params
    count = sum(parameter.numel() for parameter in sampler.model.parameters())
    latent = "x".join(map(str, sampler.samples[0].noise.shape[1:]))
    notes = [
        f"Sana-Video with {count:,} parameters in {str(sampler.dtype).removeprefix('torch.')}: "
        f"{len(sampler.samples)} x {params['steps']} sampling steps, on a latent of {latent}."
    ]
    drawn = [
        what
        for what, key in (("weights", "checkpoint"), ("prompt embeddings", "text_encoder"))
        if not params[key]
    ]
    if drawn:
        notes.append(f"The {' and the '.join(drawn)} are drawn from the seed, not trained.")
    if params["npu_fixes"]:
        notes.append("The rotary table is complex64 and the attention output contiguous, as an NPU needs.")
    return notes
