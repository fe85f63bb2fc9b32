"""Which rows are communication, by every sign that a capture gives. Each collective counts once."""

import re

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.intervals import Cover
from fusebench.profiles.tables import (
    COLLECTIVE,
    KERNEL,
    Array,
    Profile,
    StepTrace,
    Table,
    Tasks,
    categorical,
    end_ns,
    is_timed,
    mapped,
    starts_with,
)

# All are matched against names in snake case.
_WORDS = r"(?<![a-z])(all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all)"
_LIBRARIES = re.compile(
    r"(?<![a-z])([nr]ccl|msccl|oneccl|nvshmem|rocshmem)|^hc(om|cl)|cross_device_reduce"
    # Expert parallelism: DeepEP, PPLX, MoRI and TensorRT-LLM, then CANN's and DeepEP's for Ascend.
    r"|deep_ep|hybrid_ep|(?<![a-z])(in(tra|ter)node(_ll)?|pplx|moe_comm)::|(?<![a-z])ep_(dispatch|combine)"
    r"|(^|::)(dispatch|combine)_kernel$|moe_a2_?a|moe_distribute|moe_(dispatch|combine)_normal"
    r"|^notify_dispatch|^dispatch_layout|^distribute_barrier"
)
# These compute as well, or only prepare a collective's buffers, and are named after it.
_COMPUTING = re.compile(r"mat_?mul|gemm|gmm|^triton_\w*fused|copy_?(in|out)|_ffn_")
_LAUNCHERS = re.compile(rf"^(c10d::|[nr]ccl:|record_param_comms$)|^\w+::\w*?{_WORDS}")
# What HCCL runs on the AI CPU or the vector cores for a collective that has a row of its own.
_HCCL_PARTS = ("AicpuKernel", "AivKernel")
_ON_HOST = ("gloo:", "mpi:")


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _computes(name: str) -> bool:
    return bool(_COMPUTING.search(_snake(names.function_of(name))))


def _communicates(name: str) -> bool:
    if name.endswith(_HCCL_PARTS):
        return True
    # Of a kernel in a graph, only the last part is its own: the rest is its scope.
    bare = _snake(names.function_of(name).rpartition("/")[2])
    return bool(_LIBRARIES.search(bare) or re.search(_WORDS, bare)) and not _COMPUTING.search(bare)


def _launches_collectives(operator: str) -> bool:
    return bool(_LAUNCHERS.search(_snake(operator))) and not _computes(operator)


def take_host_collectives(profile: Profile) -> None:
    """Move the calls of Gloo and MPI, which work on the host's threads, from the operators to the tasks."""
    operators = profile.operators
    found = starts_with(operators.name, _ON_HOST)
    if not found.any():
        return
    calls = operators[found]
    shared = {name: calls[name] for name in ("name", "shapes", "dtypes", "start_ns", "duration_us")}
    tasks = Tasks(kind=COLLECTIVE, stream=calls.thread, launch_ns=calls.start_ns, **shared)
    profile.tasks = Tasks.join([profile.tasks, tasks])
    profile.operators = operators[~found].reset_index(drop=True)


def recognise_collectives(profile: Profile) -> None:
    """Mark the tasks that communicate. Their operators must be known already."""
    tasks = profile.tasks
    typed = tasks.op_type != ""
    named = np.where(
        typed, mapped(tasks.op_type, _communicates, bool), mapped(tasks.name, _communicates, bool)
    )
    # PyTorch's own kernels within a collective only flatten and scale its tensors.
    launched = mapped(tasks.operator, _launches_collectives, bool) & ~typed
    launched &= ~mapped(tasks.name, lambda name: "at::native" in name or _computes(name), bool)
    found = (tasks.kind == KERNEL) & (named | launched | _hccl_parts(tasks))
    if found.any():
        tasks["kind"] = tasks.kind.mask(found, COLLECTIVE)
        if is_timed(tasks) and profile.kernels_whole:
            # The profiler's own account has them as computing.
            profile.step_trace = StepTrace()
    if not (collective := (tasks.kind == COLLECTIVE).to_numpy()).any():
        return
    types = tasks.op_type.to_numpy(object, copy=True)
    own = starts_with(tasks.name[collective], "hcom_") | ~typed[collective]
    types[collective] = mapped(
        np.where(own, tasks.name[collective], types[collective]), names.collective_type
    )
    tasks["op_type"] = categorical(types)
    if (repeated := _repeated(tasks[collective])).any():
        profile.tasks = tasks.drop(tasks.index[collective][repeated]).reset_index(drop=True)


def _hccl_parts(tasks: Table) -> Array:
    return mapped(tasks.name, lambda name: re.sub(r"_\d+$", "", name).endswith(_HCCL_PARTS), bool)


def _repeated(calls: Table) -> Array:
    """Find the rows that are the inside of another."""
    whole = starts_with(calls.name, "hcom_")
    if not is_timed(calls):
        return _hccl_parts(calls) & whole.any()
    repeated: Array = whole & calls.duplicated(["device", "name", "start_ns"]).to_numpy()
    parts = ~whole & (_hccl_parts(calls) | starts_with(calls.op_type, "hcom_"))
    starts, ends = calls.start_ns.to_numpy(), end_ns(calls)
    for device in calls.device[parts].unique():
        here = (calls.device == device).to_numpy()
        repeated |= parts & here & (Cover(starts[whole & here], ends[whole & here]).within(starts, ends) > 0)
    return repeated
