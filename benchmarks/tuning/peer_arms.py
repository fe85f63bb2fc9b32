"""Times recipes and their peers in turns, in this one process. It uses no code of fusebench.

Its argument is a JSON object: `model`, `recipes` (name: folder), `peers`, `cache`, `seconds` and `unseen`.
Each peer is made as its own manual says. The last line printed is the result, as JSON.
"""

import copy
import json
import os
import random
import runpy
import sys
import time
from functools import cache, partial
from pathlib import Path

import torch
from peer_models import case_of, relative_l2, right_answers

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
_LEAST_TURNS = 5
# An arm that takes this much longer than the quickest is timed only once.
_HOPELESS = 5
# Its manual asks for 7 bits on a processor without VNNI.
_ORT_WEIGHTS = {"per_channel": True, "reduce_range": "vnni" not in Path("/proc/cpuinfo").read_text()}


class Positional(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.model, self.names = case.model, list(case.batches[0])

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


class Peers:
    """A file that a peer has built is kept in `folder`, for the next process."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        self.varies = len({str([value.shape for value in batch.values()]) for batch in case.batches}) > 1
        self.arrays = [[value.numpy() for value in batch.values()] for batch in case.batches]
        self.program = cache(self._export)

    def _export(self):
        example, auto = tuple(self.case.batches[0].values()), torch.export.Dim.AUTO
        dynamic = (tuple({0: auto, 1: auto} for _ in example),) if self.varies else None
        with torch.no_grad():
            return torch.export.export(Positional(self.case).eval(), example, dynamic_shapes=dynamic)

    def eager(self):
        return self.case.model

    def compiled(self, autocast):
        fast = torch.compile(copy.deepcopy(self.case.model), dynamic=self.varies)

        def call(**batch):
            with torch._inductor.config.patch(freezing=True), torch.autocast("cpu", enabled=autocast):
                return [fast(**batch)[0].float()]

        return call

    def onnxruntime(self, int8):
        import onnx
        import onnxruntime
        from onnxruntime import quantization

        plain, lowered = self.folder / "model.onnx", self.folder / "int8.onnx"
        if not plain.exists():
            torch.onnx.export(self.program(), f=plain, dynamo=True, verbose=False)
        if int8 and not lowered.exists():
            model = onnx.load(plain)
            del model.graph.value_info[:]
            kinds, names = (
                [node.op_type for node in model.graph.node],
                [given.name for given in model.graph.input],
            )
            if kinds.count("Conv") > kinds.count("MatMul"):
                feeds = (dict(zip(names, arrays, strict=True)) for arrays in self.arrays)
                reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(model, lowered, reader, activation_type=unsigned, **_ORT_WEIGHTS)
            else:
                quantization.quantize_dynamic(model, lowered, ["MatMul"], **_ORT_WEIGHTS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(lowered if int8 else plain, options)
        names = [given.name for given in session.get_inputs()]

        def call(**batch):
            feed = {name: value.numpy() for name, value in zip(names, batch.values(), strict=True)}
            return [torch.from_numpy(session.run(None, feed)[0])]

        return call

    def openvino(self, precision, int8):
        import nncf
        import openvino

        core, plain, lowered = openvino.Core(), self.folder / "model.xml", self.folder / "int8.xml"
        if not plain.exists():
            openvino.save_model(openvino.convert_model(self.program()), plain, compress_to_fp16=False)
        if int8 and not lowered.exists():
            model = core.read_model(plain)
            has_norms = any(node.get_type_name() == "MVN" for node in model.get_ops())
            kind = nncf.ModelType.TRANSFORMER if has_norms else None
            quantised = nncf.quantize(model, nncf.Dataset(self.arrays), model_type=kind)
            openvino.save_model(quantised, lowered, compress_to_fp16=False)
        model = core.read_model(lowered if int8 else plain)
        if not self.varies:
            model.reshape({at: list(array.shape) for at, array in enumerate(self.arrays[0])})
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        request = core.compile_model(
            model, "CPU", settings | {"ENABLE_CPU_PINNING": False}
        ).create_infer_request()
        return lambda **batch: [
            torch.from_numpy(request.infer([value.numpy() for value in batch.values()], share_inputs=True)[0])
        ]

    def makers(self):
        return {
            "eager": self.eager,
            "compile": partial(self.compiled, False),
            "compile-autocast": partial(self.compiled, True),
            "ort-fp32": partial(self.onnxruntime, False),
            "ort-int8": partial(self.onnxruntime, True),
            "ov-fp32": partial(self.openvino, "f32", False),
            "ov-bf16": partial(self.openvino, "bf16", False),
            "ov-fp32-int8": partial(self.openvino, "f32", True),
            "ov-bf16-int8": partial(self.openvino, "bf16", True),
        }


def with_recipe(case, folder):
    recipe = runpy.run_path(f"{folder}/fusebench_recipe.py")
    model = recipe["apply"](copy.deepcopy(case.model))
    recipe["warm_up"](model)
    return model


def main(model, recipes, peers, cache, seconds, unseen):
    Path(cache).mkdir(parents=True, exist_ok=True)
    case, arms, found = case_of(model), {}, {}
    checked, known = [*case.batches, *case.further], Peers(case, Path(cache)).makers()
    expected = [case.call(case.model, batch) for batch in checked]
    makers = {name: partial(with_recipe, case, folder) for name, folder in recipes.items()}
    for name, make in (makers | {name: known[name] for name in peers}).items():
        try:
            arm = make()
            errors = [
                relative_l2(want, case.call(arm, batch))
                for want, batch in zip(expected, checked, strict=True)
            ]
        except Exception as error:
            found[name] = {"fault": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        else:
            arms[name], found[name] = arm, {"error": max(errors), "steps_s": []}
    if unseen:
        for name, arm in arms.items():
            found[name]["score"] = float(right_answers(arm, unseen, seed=2).mean())
    turns, until = 0, time.monotonic() + seconds
    while turns < _LEAST_TURNS or time.monotonic() < until:
        for name in random.sample(list(arms), len(arms)):
            start = time.perf_counter()
            for batch in case.batches:
                case.call(arms[name], batch)
            found[name]["steps_s"].append(time.perf_counter() - start)
        if not turns:
            # A lossy peer may be the quickest and still be wrong, so the slowest recipe sets the scale.
            scale_s = max((found[name]["steps_s"][0] for name in recipes if name in arms), default=1e9)
            arms = {
                name: arm for name, arm in arms.items() if found[name]["steps_s"][0] < _HOPELESS * scale_s
            }
        turns += 1
    print(json.dumps(found))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
