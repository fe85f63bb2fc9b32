"""What an advice rule is given."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusebench.config.analyze import AdviceThresholds
from fusebench.profiles.advice.budget import Budget, Segments
from fusebench.profiles.advice.labels import CAST, labels_of
from fusebench.profiles.advice.remedies import remedy
from fusebench.profiles.intervals import Cover
from fusebench.profiles.names import CONVERSIONS, shortened
from fusebench.profiles.results import Advice, DeviceProfile
from fusebench.profiles.step_time import host_work
from fusebench.profiles.summary import classes_of, kernels_of
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    UNKNOWN,
    Array,
    Profile,
    Table,
    contains,
    is_timed,
    op_keys,
)
from fusebench.profiles.totals import totals
from fusebench.render.units import plural

_HIDDEN_SHARE = 0.1
_TRAINS = re.compile(r"(?i)backward|backprop|grad|bn_bw|bn_fw_tr|bntraining|collect_statistics")
_GRAPH_LAUNCH = r"^(cuda|cu|hip)GraphLaunch|^aclmdl(RI)?Execute"


@dataclass
class Evidence:
    profile: Profile
    device: DeviceProfile
    limits: AdviceThresholds

    def counted(self, table: Table) -> Table:
        """Return the rows of the counted steps, or all if the capture does not tell."""
        kept = table.step.isin(self.device.steps)
        return table[kept] if kept.any() and not kept.all() else table

    @cached_property
    def operators(self) -> Table:
        return self.counted(self.profile.operators).reset_index(drop=True)

    @cached_property
    def api(self) -> Table:
        return self.counted(self.profile.api)

    @cached_property
    def kernels(self) -> Table:
        """List the kernels without collectives, indexed by position.

        On a host, list operators by self time.
        """
        kernels = kernels_of(self.profile)
        if self.on_host:
            kernels = kernels.loc[host_work(self.profile).index]
        return self.counted(kernels).reset_index(drop=True)

    @cached_property
    def labels(self) -> Array:
        return labels_of(self.kernels, self.profile.platform)

    @cached_property
    def classes(self) -> Array:
        return np.where(self.labels == CAST, CONVERSIONS, classes_of(self.kernels))

    @cached_property
    def budget(self) -> Budget:
        time, kernels = self.device.all_steps, self.kernels
        own = kernels.path_us.fillna(kernels.duration_us).fillna(0).to_numpy()
        # Threads and statistics hide what overlaps, but no more than the computing can be gained.
        if time and own.sum() > time.computing_us:
            own = own * time.computing_us / own.sum()
        spans = kernels[["start_ns", "duration_us"]]
        overlap = not self.on_host and is_timed(spans) and Cover.of(spans).length_us < self.kernel_us - 0.001
        free_us = time.idle_us if time else 0
        if self.gaps is not None:
            free_us = min(free_us, self.gaps.length_us)
        return Budget(own, spans if overlap else None, free_us, self.gaps)

    @cached_property
    def gaps(self) -> Segments | None:
        """Find where the critical path runs and nothing is computed. Without a path, that is not known."""
        path, tasks = self.profile.path, self.profile.tasks
        if path.empty:
            return None
        busy = host_work(self.profile) if self.on_host else tasks[tasks.kind != COPY]
        return Segments.of(path[path.kind > COLLECTIVE]).partition(Cover.of(busy))[1]

    @cached_property
    def whole_us(self) -> float:
        """Return what a gain is a share of. A kernel table that is not whole cannot stand in for the step."""
        time = self.device.all_steps
        if time:
            return time.whole_us
        collectives_us = sum(row.total_us for row in self.device.collectives or ())
        return (self.kernel_us + collectives_us) * self.device.ops_whole

    @cached_property
    def replays(self) -> Table:
        return named(self.api, _GRAPH_LAUNCH)

    @cached_property
    def replayed(self) -> Array:
        """Tell which kernels a graph launched, where the capture tells."""
        return np.isin(self.kernels.launch_ns, self.replays.start_ns[self.replays.start_ns >= 0])

    @cached_property
    def trains(self) -> bool:
        return any(map(_TRAINS.search, {*self.labels, *self.kernels.name.unique()}))

    @cached_property
    def linked(self) -> bool:
        """Tell whether most kernels are tied to their launches, so that the path runs through the host."""
        return bool((self.kernels.launch_ns != UNKNOWN).mean() > 0.5)

    @property
    def mostly_replayed(self) -> bool:
        """Tell whether graphs launch most kernels.

        On an NPU, kernels are not linked to their graph's launch.
        """
        if self.device.kind == "npu":
            return len(self.replays) > 0
        return bool(self.replayed.sum() > len(self.kernels) / 2)

    @property
    def on_host(self) -> bool:
        return self.device.kind == "host"

    @cached_property
    def kernel_us(self) -> float:
        return float(self.kernels.duration_us.sum())

    @property
    def worth_us(self) -> float:
        return self.kernel_us * self.limits.min_share_pct / 100

    @property
    def steps(self) -> int:
        return self.device.step_count or 1

    def undiagnosed(self, long: bool = False) -> Table:
        """Return the kernels that no earlier rule spoke of."""
        kernels = self.kernels
        least_us = long * self.limits.min_kernel_us * kernels["count"]
        return kernels[~self.budget.explained & (kernels.duration_us >= least_us)]

    def remedy(self, *findings: str) -> str:
        return remedy("cpu" if self.on_host else self.device.kind, findings, self.trains)

    def off_the_path(self, gain_us: float, most_us: float) -> str:
        """Say why the gain is far less than the time at stake."""
        if gain_us >= most_us / 2:
            return ""
        path = self.device.critical_path
        if path and not self.on_host and path.parts_us["host"] + path.parts_us["launch"] > path.length_us / 2:
            return " The host bounds the step, so for now this helps only where it saves launches."
        return " Most of it is off the critical path, or runs beside other kernels."

    def is_hidden(self, found: Table) -> bool:
        """Tell whether other kernels run beside these nearly all the time."""
        return bool(self.budget.alone_us(found.index.to_numpy()) < _HIDDEN_SHARE * found.duration_us.sum())

    def describe(self, found: Table) -> str:
        spent = found.duration_us.sum()
        top = ", ".join(
            f"{shortened(row.name, 40)} {row.total_us:,.0f} us" for row in totals(found, op_keys(found))[:3]
        )
        share = spent / (self.kernel_us or 1)
        calls = plural(found["count"].sum(), "call")
        return f"{calls}, {spent:,.0f} us, {share:.1%} of operator time ({top})."

    def advise(
        self, rule: str, title: str, found: Table, change: str, fraction: Array | float = 1, why: str = ""
    ) -> Iterator[Advice]:
        """Give advice that would take `fraction` off each kernel of `found`, if that is worth the trouble."""
        durations = found.duration_us.to_numpy()
        most = float((durations * fraction).sum())
        if len(found) and most >= self.worth_us and not self.is_hidden(found):
            gain = self.budget.take_kernels(found.index.to_numpy(), fraction)
            evidence = f"{why} {self.describe(found)}{self.off_the_path(gain, most)}".strip()
            yield Advice(rule, title, evidence, change, float(durations.sum()), gain)


def named(spans: Table, pattern: str) -> Table:
    return spans[contains(spans.name, pattern)]


Rule = Callable[[Evidence], Iterator[Advice]]
