"""What can be told from the name of a kernel, a collective or a range."""

import re
from functools import lru_cache

STEP_MARK = "ProfilerStep#"
OWN_RANGE = "fusebench::"
TARGET_RANGE = "fusebench::target"
MODULE_RANGE = "fusebench::module::"
PHASE_RANGE = "fusebench::phase::"
# Ours for certain, where a capture does not say which calls are annotations.
KNOWN_RANGES = (TARGET_RANGE, MODULE_RANGE, PHASE_RANGE, "fusebench::mark::", "fusebench::call")
MODULE_MARK = "nn.Module: "
# Host calls that show work on an NPU, even where the device was not recorded.
NPU_CALLS = ("aclnn", "npu::")
DATA_LOADER = "enumerate(DataLoader)"

CONVERSIONS, OTHER = "cast and format", "vector and other"
ATTENTION, CONVOLUTION, MATMUL = "attention", "convolution", "matmul"
HEAVY = (ATTENTION, CONVOLUTION, MATMUL)
# The first that matches wins. They cover CANN, aten, Triton, NVIDIA's and AMD's libraries, and LLM servers.
_CLASSES = (
    # Named after the products around them, or after the cache that they fill.
    (OTHER, r"^triton_(poi|red|per)_|(and|concat)_cache"),
    (
        ATTENTION,
        r"attention|attn|flash_|fmha|sdpa|(?<![a-z])mla|batch(decode|prefill)with|^bwd_kernel_d[kq]|::pa_",
    ),
    (
        CONVERSIONS,
        r"^(cast|transdata|to|_to_copy|type_as|npu_dtype_cast)$|nchwtonhwc|nhwctonchw|^batched_transpose_"
        r"|^subtensoropwithcast",
    ),
    (
        CONVOLUTION,
        r"conv(?!er)|(?<![a-z])(?<!pool\d)[dw]grad|fprop|cudnn.*gemm|[sh]\d*cudnn|winograd|fft2d"
        r"|^igemm_(fwd|bwd|wrw)|xdlops_bwd_(weight|data)",
    ),
    (
        MATMUL,
        r"matmul|gemm|gemv|^(add|b|badd)?b?m[mv]$|^_\w+_mm$|^_?linear(_pointwise)?$|^(nvjet|bmm_|(custom_)?cijk_)"
        r"|^triton_(tem_fused\w*_(add|b)?)?mm|splitkreduce|wvsplitk|marlin|machete|fused_moe_kernel|::fmoe_",
    ),
    ("data movement", r"^(tensormove|transpose|memset|asstrided|copy_|clone|cat)$|slice|concat|^split[vd]*$"),
)
_WRAPPERS = r"^(gpu_|[AB]?(Un|Bin)ary\w*Functor|PointwiseOp|ReduceOp|func_wrapper|operator|array)|Metadata"


def guessed_type(name: str) -> str:
    """Return the operator type within a kernel's name, for captures that record no types."""
    if name.startswith(("aten::", "npu::")):
        return name.partition("::")[2]
    if name.startswith("aclnn") or name.endswith("_MemSet") or re.fullmatch(r"trans_\w+?_\d+", name):
        return re.sub(r"_\d+$", "", name).rpartition("_")[2]
    if re.fullmatch(r"[A-Z][A-Za-z0-9]*", name):
        return re.sub(r"(?<![V\d])\d+$", "", name)
    found = re.search(r"/(\w+)-op\d+$", name)
    return found[1] if found else name


@lru_cache(maxsize=1 << 14)
def class_of(name: str) -> str:
    """Return a kind of work that means the same on every device."""
    # The types that PyTorch's own kernels are instantiated with say nothing of their work.
    bare = guessed_type(function_of(name) if "at::native::" in name else name).lower()
    return next((kind for kind, pattern in _CLASSES if re.search(pattern, bare)), OTHER)


def is_descriptive(name: str) -> bool:
    """Tell whether a kernel is named after what it does, as CANN's and PyTorch's own are."""
    return "at::native" in name or name.isalnum() or guessed_type(name) != name


def function_of(name: str) -> str:
    """Return a GPU kernel's name without its return type, template arguments and parameters."""
    return re.split(r"[<(]", name.replace("(anonymous namespace)::", "").removeprefix("void "))[0].strip()


def collective_type(name: str) -> str:
    """Strip the counters that make the name of each call of a collective unique."""
    name = name.partition("@")[0]
    if name.startswith("hcom_"):
        return "hcom_" + name[5:].partition("_")[0] + "_"
    return re.sub(r"(-op\d+)?(_\d+)*$", "", function_of(name).rpartition("/")[2]) or name


def collective_kind(name: str) -> str:
    """Return the same word for HCCL's and NCCL's form of a collective."""
    kinds = "allreduce|allgather|reducescatter|alltoall|broadcast|sendrecv|send|receive|reduce|barrier"
    found = re.search(kinds, name.lower().replace("_", ""))
    return found[0] if found else name


def _operation_first(name: str) -> str:
    """PyTorch's GPU kernels share a few templates, and name their operation deep among the arguments."""
    kernel = function_of(name).rpartition("::")[2]
    if re.search("^(vectorized_|unrolled_)?elementwise_kernel|^reduce_kernel|multi_tensor_apply", kernel):
        for function, first_type in re.findall(r"::(\w+)(?:(<[\w:]+)|\()", name.partition(kernel)[2]):
            if not re.search(_WRAPPERS, function):
                return f"{function}{first_type and first_type + '>'} in {kernel}"
    return name.replace("(anonymous namespace)::", "").replace("at::native::", "")


def shortened(name: str, limit: int = 70) -> str:
    """Shorten a name for a chart's axis or a terminal. Both ends say more than its start alone."""
    name = name.removeprefix("void ")
    if len(name) > limit and name.startswith("at::native::"):
        name = _operation_first(name)
    return name if len(name) <= limit else f"{name[: limit * 2 // 3]}…{name[-(limit // 3 - 1) :]}"
