from types import SimpleNamespace

import torch


class DPMS:
    noise_schedule = SimpleNamespace(T=1, total_N=1000)

    def __init__(self, model, condition, uncondition, cfg_scale, model_kwargs, **options):
        self.model, self.scale, self.model_kwargs = model, cfg_scale, model_kwargs
        self.text = torch.cat([uncondition, condition]) if cfg_scale > 1 else condition

    def get_time_steps(self, skip_type, start, end, count, device, shift):
        return torch.linspace(start, end, count + 1, device=device) ** (1 / shift)

    def model_fn(self, x, t):
        inputs = (torch.cat([x] * len(self.text)), 1000 * t.expand(len(self.text)), self.text)
        try:
            output = self.model(*inputs, **self.model_kwargs)
        except Exception:
            output = self.model(*inputs, **self.model_kwargs)[:1]
        return torch.lerp(output[:1], output[-1:], self.scale)

    def multistep_dpm_solver_update(self, x, outputs, times, t, order):
        slope = outputs[-1] if order == 1 else 1.5 * outputs[-1] - 0.5 * outputs[-2]
        return x + (t - times[-1]) * slope

    def sample(self, x, steps, order, skip_type, method, flow_shift):
        times = self.get_time_steps(skip_type, 1, 0.001, steps, x.device, flow_shift)
        outputs = []
        for at in range(steps):
            outputs.append(self.model_fn(x, times[at]))
            usable = min(order, at + 1, steps - at)
            x = self.multistep_dpm_solver_update(x, outputs, times[: at + 1], times[at + 1], usable)
        return x
