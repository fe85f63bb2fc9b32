"""Records whole generations, makes a few schedules from them, and keeps the one that ends closest."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d
from torch.utils._pytree import tree_leaves

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.sampling import first_rise_of, loop_of
from ..finding.site import Proof, Site
from ..finding.swapping import watched_forwards
from ..plans import PlanStore
from ..runtime.denoising import Loop, Tracker, are_latents
from ..traits import traits_of
from . import Options
from .apply import Step, call_or_skip
from .calibration import Recording, schedules_of

NEVER_RAN = "no step of a whole generation was skipped"
# Early steps decide a picture's coarse shape, which is faint beside the noise. So the fit also weighs the
# means of neighbouring values, or it would shrink the picture towards grey.
_NEIGHBOURS, _COARSE_WEIGHT = 64, 640
_VALUES_KEPT = 16384
_MOST_STEPS = 250


class _Seen(NamedTuple):
    timestep: float
    move: float
    latents: Tensor
    output: Tensor
    is_alike: bool
    """The latents have the output's shape. With a mask among their channels, for example, they do not."""


def find(site: Site, options: Options) -> Plan:
    loop: Loop = _remembered(site, "loop", lambda: loop_of(site)[0])
    recording: Recording = _remembered(site, "recording", lambda: _recording(_generations(site, loop)))
    steps = len(recording["timesteps"])
    calls = max(1, round(steps * (1 - options.skip)))
    if calls == steps:
        raise NotApplied(f"that share of {steps} steps is not one step. Raise skip")
    schedule = _remembered(site, f"{calls} calls", lambda: _best_schedule(site, loop, recording, calls))
    return {"steps": [{"loop": loop, "schedule": schedule}], "targets": [""], "refused": []}


def count(proof: Proof) -> int:
    return first_rise_of(proof, "skipped")


def _remembered(site: Site, key: str, make: Callable[[], Any]) -> Any:
    """A run calibrates once for all candidates whose other parts only round differently."""
    if not (site.folder and isinstance(site.identity, list)):
        return make()
    workload, earlier = site.identity
    changes = [
        entry for entry in earlier if traits_of(entry)["precision"] == "lossy" or entry.get("function")
    ]
    store = PlanStore(site.folder, {"skip_steps": key, "of": {**workload, "holds_out": None}})
    if not store.get(changes):
        store.put(changes, {"found": make()})
    return store.get(changes)["found"]


def _best_schedule(site: Site, loop: Loop, recording: Recording, calls: int) -> list[Step]:
    """A recording cannot show how the model answers an error in its latents, so each schedule is run."""

    def error_of(schedule: list[Step]) -> float:
        skipping = partial(call_or_skip, Tracker(site.module, loop, Counter()), schedule, Counter())
        with watched_forwards([(site.module, skipping)]):
            ends = _ends(_generations(site, loop))
        if len(ends) != len(recording["ends"]):
            return np.inf
        return float(np.nan_to_num(np.square(np.subtract(ends, recording["ends"])).sum(), nan=np.inf))

    schedules = schedules_of(recording, calls)
    return min(schedules, key=error_of) if len(schedules) > 1 else schedules[0]


def _generations(site: Site, loop: Loop) -> list[list[_Seen]]:
    """Run the jobs for calibration. Return the calls of each branch that has all the timesteps."""
    tracker, runs = Tracker(site.module, loop, Counter()), list[list[_Seen]]()

    def note(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        branch, result = tracker.follow(args, kwargs), forward(*args, **kwargs)
        if branch:
            output, *others = tree_leaves(result)
            if others or not are_latents(output):
                raise NotApplied("the denoiser returns something other than one tensor like its latents")
            if branch.step >= _MOST_STEPS:
                raise NotApplied(f"a generation has over {_MOST_STEPS} steps. Take fewer first")
            if not branch.step:
                runs.append(branch.kept.setdefault("run", []))
            parts, is_alike = (_part(branch.latents), _part(output)), branch.latents.shape == output.shape
            branch.kept["run"].append(_Seen(branch.timestep, branch.move(), *parts, is_alike))
        return result

    with watched_forwards([(site.module, note)]):
        (site.workload.calibration or site.workload.final or site.workload.probe)()
    timesteps = [seen.timestep for seen in max(runs, key=len, default=[])]
    if len(timesteps) < 2:
        raise NotApplied("no two steps of a generation have the same prompt and shapes")
    return [run for run in runs if [seen.timestep for seen in run] == timesteps]


def _recording(runs: list[list[_Seen]]) -> Recording:
    def products_of(run: list[_Seen], neighbours: int) -> Any:
        pairs = ((seen.latents if seen.is_alike else 0 * seen.output, seen.output) for seen in run)
        rows = torch.stack([row for pair in pairs for row in pair])
        means = avg_pool1d(rows, min(neighbours, rows.shape[1])).numpy()
        return means @ means.T / means.shape[1]

    fine, coarse = (np.mean([products_of(run, count) for run in runs], axis=0) for count in (1, _NEIGHBOURS))
    products = fine + _COARSE_WEIGHT * coarse
    if not np.isfinite(products).all():
        raise NotApplied("a generation gives NaN or Inf")
    return {
        "timesteps": [seen.timestep for seen in runs[0]],
        "moves": [max(seen.move for seen in step) for step in zip(*runs, strict=True)],
        "products": products.tolist(),
        "mean_squares": fine.diagonal().tolist(),
        "ends": _ends(runs),
    }


def _ends(runs: list[list[_Seen]]) -> list[float]:
    return torch.cat([run[-1].latents for run in runs]).tolist()


def _part(values: Tensor) -> Tensor:
    """Return the same few elements of every tensor of this size."""
    flat = values.cpu().flatten()
    if len(flat) > _VALUES_KEPT:
        runs, generator = flat.unfold(0, _NEIGHBOURS, _NEIGHBOURS), torch.Generator().manual_seed(0)
        flat = runs[torch.randint(len(runs), (_VALUES_KEPT // _NEIGHBOURS,), generator=generator)].flatten()
    return flat.to(torch.float64, copy=True)
