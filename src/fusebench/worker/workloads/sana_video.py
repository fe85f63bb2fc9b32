"""diffusers' Sana-Video transformer with its flow-matching DPM solver and guidance, on seeded weights."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_sana_video import SanaVideoTransformer3DModel
from diffusers.schedulers.scheduling_dpmsolver_multistep import DPMSolverMultistepScheduler

from .base import Call, Request, Workload
from .weights import DTYPES, RANDOM_WEIGHTS, draw_parameters

_LATENT_CHANNELS = 16
_PROBE_TIMESTEP = 500.0


def build(request: Request) -> Workload:
    sampler = _Sampler(request.params, request.device)
    return Workload(
        new_stepper=sampler.new_stepper,
        probe=sampler.probe,
        module=sampler.model,
        final=sampler.sample,
        steps_per_sample=request.params["steps"],
        notes=[RANDOM_WEIGHTS],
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
        shape = (1, _LATENT_CHANNELS, params["frames"], params["height"], params["width"])
        self._noise = torch.randn(shape, generator=generator).to(device)
        # The negative prompt first, and shorter, so that the mask matters.
        text = torch.randn(2, params["text_tokens"], params["text_dim"], generator=generator)
        self._text = text.to(device, self._dtype)
        self._mask = torch.ones(2, params["text_tokens"], dtype=torch.long, device=device)
        self._mask[0, params["text_tokens"] // 2 :] = 0

    @torch.no_grad()
    def _predict(self, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        prediction: torch.Tensor = self.model(
            torch.cat([latents, latents]).to(self._dtype),
            encoder_hidden_states=self._text,
            encoder_attention_mask=self._mask,
            timestep=timestep.expand(2),
            return_dict=False,
        )[0]
        return prediction

    def probe(self) -> torch.Tensor:
        return self._predict(self._noise, torch.tensor(_PROBE_TIMESTEP, device=self._device))

    def _denoise(self) -> Iterator[torch.Tensor]:
        """The latents after each step, sample after sample."""
        solver = DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=self._params["flow_shift"]
        )
        while True:
            solver.set_timesteps(self._params["steps"], device=self._device)
            solver.set_begin_index(0)
            latents = self._noise
            for timestep in solver.timesteps:
                unguided, guided = self._predict(latents, timestep).float().chunk(2)
                flow = unguided + self._params["cfg_scale"] * (guided - unguided)
                latents = solver.step(flow, timestep, latents, return_dict=False)[0]
                yield latents

    def new_stepper(self) -> Call:
        return self._denoise().__next__

    def sample(self) -> object:
        step = self.new_stepper()
        for _ in range(self._params["steps"] - 1):
            step()
        return step()
