"""Which host call lies within which, and which of them launched each task."""

from itertools import pairwise

import numpy as np

from fusebench.profiles.tables import (
    COPY,
    UNKNOWN,
    Array,
    Profile,
    Steps,
    Table,
    categorical,
    end_ns,
    first_filled,
    is_serving,
    is_timed,
    mapped,
    pick,
    starts_with,
)


class Tree:
    """`spans` by thread and time, outer before inner, with each one's parent and self time."""

    def __init__(self, spans: Table) -> None:
        order = np.lexsort((-spans.duration_us, spans.start_ns, spans.thread))
        self.spans = spans = spans.iloc[order].reset_index(drop=True)
        self._starts, self._ends = spans.start_ns.to_numpy(), end_ns(spans)
        threads, durations = spans.thread.to_numpy(), spans.duration_us.to_numpy()
        edges = [0, *(np.flatnonzero(np.diff(threads)) + 1).tolist(), len(spans)] if len(spans) else [0]
        self._threads = {int(threads[a]): (a, b) for a, b in pairwise(edges)}
        self.parents = np.full(len(spans), UNKNOWN)
        for first, last in self._threads.values():
            self.parents[first:last] = self._parents(first, last)
        inner = np.flatnonzero(self.parents != UNKNOWN)
        outer = self.parents[inner]
        # Rounded timestamps can make a call seem to outlast its caller.
        within = np.minimum(durations[inner], (self._ends[outer] - self._starts[inner]) / 1000)
        spans["self_us"] = np.maximum(durations - np.bincount(outer, within, len(spans)), 0)
        names, reentrant = spans.name.cat.codes.to_numpy(), np.zeros(len(spans), bool)
        while len(inner):
            reentrant[inner] |= names[inner] == names[outer]
            outer = self.parents[outer]
            inner, outer = inner[outer != UNKNOWN], outer[outer != UNKNOWN]
        spans["reentrant"] = reentrant

    def _parents(self, first: int, last: int) -> Array:
        """Find the nearest earlier span that is still open.

        All rows leap back along their guesses at once.
        """
        starts, ends = self._starts[first:last], self._ends[first:last]
        guess = np.arange(last - first) - 1
        guess[1:][np.maximum.accumulate(ends)[:-1] <= starts[1:]] = UNKNOWN
        open_rows = np.flatnonzero(guess != UNKNOWN)
        while len(open_rows := open_rows[ends[guess[open_rows]] <= starts[open_rows]]):
            guess[open_rows] = guess[guess[open_rows]]
        return np.where(guess == UNKNOWN, UNKNOWN, guess + first)

    def owners(self, threads: Array, times: Array) -> Array:
        """Find the innermost span that was open on each thread at each time."""
        threads, times = np.asarray(threads), np.asarray(times)
        found = np.full(len(times), UNKNOWN)
        for thread in set(np.unique(threads).tolist()) & self._threads.keys():
            first, last = self._threads[thread]
            mine = np.flatnonzero(threads == thread)
            before = np.searchsorted(self._starts[first:last], times[mine], "right")
            found[mine] = np.where(before > 0, before - 1 + first, UNKNOWN)
        rows = np.flatnonzero(found != UNKNOWN)
        while len(rows := rows[self._ends[found[rows]] < times[rows]]):
            found[rows] = self.parents[found[rows]]
            rows = rows[found[rows] != UNKNOWN]
        return found

    def charge(self, owners: Array, amounts: Array) -> None:
        """Give each span the device time that it launched itself, and that with its callees'."""
        rows, amounts = owners[owners != UNKNOWN], amounts[owners != UNKNOWN]
        self.spans["device_self_us"] = np.bincount(rows, amounts, len(self.spans)).astype(float)
        total = np.zeros(len(self.spans))
        while len(rows):
            np.add.at(total, rows, amounts)
            rows = self.parents[rows]
            rows, amounts = rows[rows != UNKNOWN], amounts[rows != UNKNOWN]
        self.spans["device_total_us"] = total

    def nearest(self, rows: Array, wanted: Array) -> Array:
        """Return each row or its nearest ancestor that is `wanted`."""
        found = rows.copy()
        climbing = np.flatnonzero(found != UNKNOWN)
        while len(climbing := climbing[~wanted[found[climbing]]]):
            found[climbing] = self.parents[found[climbing]]
            climbing = climbing[found[climbing] != UNKNOWN]
        return found


def connect(profile: Profile) -> None:
    """Fill in what follows from the times: self times, each task's operator and module, and steps."""
    tasks = profile.tasks
    launched = bool((tasks.launch_ns != UNKNOWN).any())
    # An NPU's SDMA tasks are the inside of a collective, which is counted itself.
    work = np.where((tasks.kind == COPY) & (tasks.name == "SDMA"), 0, tasks.duration_us)
    if is_timed(profile.operators):
        tree = Tree(profile.operators)
        operators = profile.operators = tree.spans
        real = ~operators.annotation.to_numpy()
        operators["outermost"] = real & (tree.nearest(tree.parents, real) < 0)
        # torch_npu wraps each launch in a call named after the kernel. The framework's operator is above it.
        framework = mapped(operators.name, lambda name: "::" in name, bool)
        if launched:
            owners = tree.owners(tasks.launch_thread, tasks.launch_ns)
            tree.charge(owners, work)
            # An annotation is around many kernels, and is the operator of none.
            above = tree.nearest(owners, framework & real)
            owners = np.where(above == UNKNOWN, tree.nearest(owners, real), above)
            tasks["operator"] = categorical(pick(operators.name, owners, ""))
            if profile.platform == "cuda":
                tasks["shapes"] = categorical(pick(operators.shapes, owners, ""))
                tasks["dtypes"] = categorical(pick(operators["dtypes"], owners, ""))
        if (profile.allocations.thread != UNKNOWN).any():
            owners = tree.owners(profile.allocations.thread, profile.allocations.start_ns)
            outer = tree.nearest(owners, ~starts_with(operators.name, ("aten::empty", "aten::resize_")))
            profile.allocations["name"] = categorical(
                pick(operators.name, np.where(outer == UNKNOWN, owners, outer), "")
            )
    if is_timed(profile.modules):
        tree = Tree(profile.modules)
        profile.modules = tree.spans
        tree.spans["name"] = categorical(_module_paths(tree))
        if launched:
            owners = tree.owners(tasks.launch_thread, tasks.launch_ns)
            tree.charge(owners, work)
            tasks["module"] = categorical(pick(tree.spans.name, owners, ""))
    if is_timed(profile.api):
        profile.api = Tree(profile.api).spans
    _assign_steps(profile)


def _module_paths(tree: Tree) -> Array:
    paths: list[str] = []
    known: dict[tuple[str, str], str] = {}
    for name, parent in zip(tree.spans.name.tolist(), tree.parents.tolist(), strict=True):
        key = (paths[parent] if parent != UNKNOWN else "", name)
        if key not in known:
            known[key] = "/".join(filter(None, key))[-1000:]
        paths.append(known[key])
    return np.array(paths, object)


def _assign_steps(profile: Profile) -> None:
    tasks = profile.tasks
    steps = first_filled(profile.steps, _steps_of_tasks(tasks))
    # A server samples its tokens after the mark has closed, so its step lasts until the next mark.
    marked = not profile.steps.empty and not is_serving(profile)
    if steps.empty:
        return
    steps = steps.sort_values("start_ns")
    starts, ends, numbers = steps.start_ns.to_numpy(), end_ns(steps), steps.step.to_numpy()

    def step_at(times: Array, closed: Array | bool) -> Array:
        at = np.searchsorted(starts, times, "right") - 1
        return np.where((at < 0) | (closed & (times > ends[at])), UNKNOWN, numbers[at])

    for table in (*profile.host_tables, profile.memory, profile.allocations):
        # The runtime's own thread may finish a step's calls after the step's range has closed.
        table["step"] = step_at(table.start_ns.to_numpy(), marked and table is not profile.api)
    launched = tasks.launch_ns != UNKNOWN
    by_time = step_at(np.where(launched, tasks.launch_ns, tasks.start_ns), launched & marked)
    tasks["step"] = np.where(tasks.step == UNKNOWN, by_time, tasks.step)


def _steps_of_tasks(tasks: Table) -> Table:
    """Make steps without the host's marks, by taking each to begin with its first task."""
    first = tasks.start_ns[(tasks.step != UNKNOWN) & (tasks.start_ns != UNKNOWN)].groupby(tasks.step).min()
    return Steps(step=first.index, start_ns=first, duration_us=0)
