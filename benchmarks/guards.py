"""What a recipe's guards cost, as a share of the optimised step, on small inputs where that share is largest.

The guards of a call are timed where they run, between two steps of the model, with the caches as those leave
them. Each changed layer adds one indirect call, which is timed apart and multiplied by their number.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.runtime.patch import Patch, ThreadState
from fusebench.worker.workloads.base import Workload

TARGET = 0.01
# Only half_weights and frozen weights make the guards follow every layer and every weight.
ENTRIES = ("autocast", "packed_weights", "half_weights")


def models() -> dict[str, tuple[Callable[[], Any], str, torch.Tensor]]:
    """The sizes of MiniLM, SmolLM2-135M and ResNet-50, with random weights."""
    bert = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    llama = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        use_cache=False,
        **heads,
    )
    ids, image = torch.ones(1, 32, dtype=torch.long), torch.ones(1, 3, 224, 224)

    def writer() -> Any:
        model = transformers.LlamaForCausalLM(llama)
        model.generation_config.update(min_new_tokens=8, max_new_tokens=8, use_cache=True, pad_token_id=0)
        return model

    return {
        "MiniLM, 32 tokens": (lambda: transformers.BertModel(bert), "forward", ids),
        "SmolLM2, 1 token": (writer, "forward", ids[:, :1]),
        "SmolLM2, generate 8": (writer, "generate", ids[:, :4]),
        "ResNet-50, 1 image": (
            lambda: transformers.ResNetModel(transformers.ResNetConfig()),
            "forward",
            image,
        ),
    }


def indirection_s() -> float:
    layer, thread = torch.nn.Identity(), ThreadState()
    thread.fast = True
    patch = Patch(layer, "forward", thread, print)
    patched_s, plain_s = (
        min(timeit.repeat(lambda call=call: call(0), number=1000)) for call in (patch, layer.forward)
    )
    return (patched_s - plain_s) / 1000


def measure(workload: Workload, method: str, x: torch.Tensor, entry: str, steps: int) -> tuple[float, float]:
    """Return the median seconds of the guards and of a step."""
    arm, inside_s, outside_s = LoadedSide(workload, create_backend("cpu"), [{"name": entry}]), [], []
    with arm.active():
        gate = getattr(workload.module, method)
        patches = sum(isinstance(vars(layer).get("forward"), Patch) for layer in workload.module.modules())
        patches *= 8 if method == "generate" else 1
        model_call = gate.fast

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            output = model_call(*args)
            inside_s.append(time.perf_counter() - start)
            return output

        gate.fast = timed
        with torch.no_grad():
            for _ in range(steps):
                start = time.perf_counter()
                gate(x)
                outside_s.append(time.perf_counter() - start - inside_s[-1])
    arm.close()
    return statistics.median(outside_s) + patches * indirection_s(), statistics.median(inside_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps, worst = parser.parse_args().steps, 0.0
    torch.set_num_threads(1)
    for name, (build, method, x) in models().items():
        model = build().eval()
        step = torch.no_grad()(lambda model=model, method=method, x=x: getattr(model, method)(x))
        for entry in ENTRIES:
            guards_s, step_s = measure(Workload(lambda step=step: step, step, model), method, x, entry, steps)
            worst = max(worst, guards_s / step_s)
            times = f"{guards_s * 1e6:5.0f} us of {step_s * 1e3:6.1f} ms"
            print(f"{name:20} {entry:15} {times}: {guards_s / step_s:.2%}")
    print(f"The largest share is {worst:.2%}, and the target is at most {TARGET:.0%}.")
    return worst > TARGET


if __name__ == "__main__":
    sys.exit(main())
