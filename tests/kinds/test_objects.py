import threading

import pytest
import torch
from torch import nn

from fusebench.config.kind import kind_of
from fusebench.worker import sending
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request
from tests.worker.optimizations.whole_model import arm_of, calls, stepped


def workload_of(folder, model, made, **params):
    sending.save(model, folder / "model.pt")
    sending.save([{"args": (), "kwargs": {}} | call for call in made], folder / "calls.pt")
    params |= {name: str(folder / f"{name}.pt") for name in ("model", "calls")}
    return build_workload("objects", Request("cpu", kind_of("objects").complete(params), {}, None, folder))


def test_a_call_that_changes_its_arguments_gets_them_anew_each_time(tmp_path):
    def changing(x, notes, generator):
        notes.append(1)
        return x.add_(len(notes)) + torch.rand(1, generator=generator)

    def doubling(x):
        return x.mul_(2)

    for function, args in ((changing, (torch.ones(2), [], torch.Generator())), (doubling, (torch.ones(2),))):
        arm = arm_of(workload_of(tmp_path, function, [{"args": args, "grad": "inference"}]))
        first = stepped(arm).clone()
        assert all(output.equal(first) for output in (stepped(arm), arm.workload.probe(), stepped(arm)))


def test_the_entry_is_called_in_the_calls_modes_and_its_module_is_optimised(tmp_path):
    class Pipeline:
        def __init__(self):
            self.unet = nn.Linear(2, 2).eval()

        def run(self, x):
            return self.unet(x), torch.is_grad_enabled()

    made = [{"args": (torch.ones(3, 2),)}, {"kwargs": {"x": torch.ones(1, 2)}, "autocast": "bfloat16"}]
    workload = workload_of(tmp_path, Pipeline(), made, entry="run", module="unet")
    output, gradients = stepped(arm_of(workload))
    assert (output.dtype, gradients, workload.inputs.shapes) == (torch.bfloat16, False, ["(3, 2)", "(1, 2)"])
    assert calls(arm_of(workload, {"torch_compile": {"backend": "eager"}})) == [2]


def test_what_cannot_be_sent_is_named(tmp_path):
    model, lock = nn.Sequential(nn.Linear(2, 2)), threading.Lock()
    model[0].guard = lock
    with pytest.raises(sending.Unsendable, match=r"^model\.0\.guard is a lock"):
        sending.save(model, tmp_path / "model.pt")
    with pytest.raises(sending.Unsendable, match=r"^model's variable lock is a lock"):
        sending.save(lambda: lock, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def test_a_transformers_model_that_was_sent_still_gives_its_hidden_states(tmp_path):
    from transformers import BertConfig, BertModel, modeling_utils

    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    sending.save(BertModel(BertConfig(**sizes, intermediate_size=8)), tmp_path / "model.pt")
    del modeling_utils._CAN_RECORD_REGISTRY[str(BertModel)]
    model = sending.load(tmp_path / "model.pt", "cpu", "cpu")
    assert len(model(torch.ones(1, 3).long(), output_hidden_states=True).hidden_states) == 3
