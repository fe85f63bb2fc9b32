"""diffusers' Sana-Video transformer with its flow-matching DPM solver and guidance, on seeded weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from diffusers.models import normalization
from diffusers.models.transformers.transformer_sana_video import SanaVideoTransformer3DModel
from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler

from ...worker.workloads.base import Call, Inputs, Request, Workload
from ...worker.workloads.weights import DTYPES, RANDOM_WEIGHTS, draw_parameters

_LATENT_CHANNELS = 16
_DECOMPOSED = (
    "As decomposed_norm asks, diffusers' own call of npu_rms_norm is switched off. "
    "A program that uses diffusers as it is has the fused norm already."
)


class _Sample(NamedTuple):
    noise: torch.Tensor
    text: torch.Tensor
    mask: torch.Tensor
    probe_timestep: float


def build(request: Request) -> Workload:
    notes = [RANDOM_WEIGHTS]
    if request.params["decomposed_norm"] and request.device.startswith("npu"):
        vars(normalization)["is_torch_npu_available"] = lambda: False
        notes.append(_DECOMPOSED)
    sampler = _Sampler(request.params, request.device)
    return Workload(
        new_stepper=sampler.new_stepper,
        probe=sampler.probe,
        module=sampler.model,
        inputs=sampler.inputs,
        final=sampler.sample,
        calibration=sampler.calibration,
        steps_per_sample=request.params["steps"],
        notes=notes,
    )


def _transformer(params: dict[str, Any]) -> Any:
    model = SanaVideoTransformer3DModel(
        in_channels=_LATENT_CHANNELS,
        out_channels=_LATENT_CHANNELS,
        num_layers=params["depth"],
        num_attention_heads=params["heads"],
        attention_head_dim=params["head_dim"],
        num_cross_attention_heads=params["heads"],
        cross_attention_head_dim=params["head_dim"],
        cross_attention_dim=params["heads"] * params["head_dim"],
        caption_channels=params["text_dim"],
        mlp_ratio=3.0,
    )
    draw_parameters(model, params["seed"])
    # Parameters only: the rotary tables keep their precision.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[params["dtype"]])
    return model.eval()


class _Sampler:
    def __init__(self, params: dict[str, Any], device: str) -> None:
        self.model = _transformer(params).to(device)
        self._params = params
        self._device = device
        self._dtype = DTYPES[params["dtype"]]
        generator = torch.Generator().manual_seed(params["seed"] + 1)
        size, tokens = (params["frames"], params["height"], params["width"]), params["text_tokens"]
        samples = [
            self._draw(generator, size, tokens, (tokens // 2, tokens), 500.0),
            self._draw(generator, size, tokens, (tokens, max(1, tokens // 4)), 900.0),
            self._draw(generator, size, tokens, (max(1, tokens // 3), tokens - 1), 200.0, scale=3),
            self._draw(generator, (size[0] + 1, 4, 6), tokens + 3, (1, tokens), 50.0),
        ]
        self._for_calibration = self._draw(generator, size, tokens, (tokens // 2, tokens - 1), 500.0)
        self._timed = self._on_device(samples[0])
        self.inputs = Inputs([self._timed, *samples[1:]], other_shapes=1, fresh=self._on_device)

    def _on_device(self, sample: _Sample) -> _Sample:
        noise, text, mask = (
            tensor.to(self._device, copy=True) for tensor in (sample.noise, sample.text, sample.mask)
        )
        return _Sample(noise, text, mask, sample.probe_timestep)

    def _draw(
        self,
        generator: torch.Generator,
        size: tuple[int, ...],
        tokens: int,
        used: tuple[int, int],
        timestep: float,
        scale: float = 1,
    ) -> _Sample:
        """Draws a sample.

        The negative prompt comes first; the two differ in length, so that the mask matters.
        """
        noise = torch.randn((1, _LATENT_CHANNELS, *size), generator=generator)
        text = torch.randn(2, tokens, self._params["text_dim"], generator=generator)
        mask = (torch.arange(tokens) < torch.tensor(used)[:, None]).long()
        return _Sample(scale * noise, scale * text.to(self._dtype), mask, timestep)

    @torch.no_grad()
    def _predict(self, sample: _Sample, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        prediction: torch.Tensor = self.model(
            torch.cat([latents, latents]).to(self._dtype),
            encoder_hidden_states=sample.text,
            encoder_attention_mask=sample.mask,
            timestep=timestep.expand(2),
            return_dict=False,
        )[0]
        return prediction

    def probe(self) -> torch.Tensor:
        sample = self.inputs.now
        return self._predict(sample, sample.noise, torch.tensor(sample.probe_timestep, device=self._device))

    def _denoise(self, sample: _Sample) -> Iterator[torch.Tensor]:
        """Yields the latents after each step, sample after sample."""
        solver = DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=self._params["flow_shift"]
        )
        while True:
            solver.set_timesteps(self._params["steps"], device=self._device)
            solver.set_begin_index(0)
            latents = sample.noise
            for timestep in solver.timesteps:
                unguided, guided = self._predict(sample, latents, timestep).float().chunk(2)
                flow = unguided + self._params["cfg_scale"] * (guided - unguided)
                latents = solver.step(flow, timestep, latents, return_dict=False)[0]
                yield latents

    def new_stepper(self) -> Call:
        return self._denoise(self._timed).__next__

    def calibration(self) -> None:
        steps = self._denoise(self._on_device(self._for_calibration))
        for _ in range(self._params["steps"]):
            next(steps)

    def sample(self) -> object:
        step = self.new_stepper()
        for _ in range(self._params["steps"] - 1):
            step()
        return step()
