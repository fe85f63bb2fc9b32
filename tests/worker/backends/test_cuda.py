"""Without a GPU, torch.cuda's calls are checked against their real signatures only."""

from unittest.mock import Mock, create_autospec

import pytest
import torch

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import WorkloadError
from fusebench.worker.optimizations.fused_rms_norm import apply as rms_norm
from fusebench.worker.optimizations.runtime.unsupported import Unsupported
from fusebench.worker.ranks import Rank

MB = 1 << 20


class TwoGpus:
    """torch.cuda's calls that the backend makes. GPU 1 holds a graph, and GPU 0 is someone else's."""

    def __init__(self):
        self.opened = set()

    def device_count(self):
        return 2

    def _open(self, device):
        self.opened.add(device)

    set_device = synchronize = reset_peak_memory_stats = _open

    def empty_cache(self):
        pass

    def max_memory_allocated(self, device):
        return [900 * MB, 3 * MB][device]

    def memory_reserved(self, device):
        return [900 * MB, 24 * MB][device]

    def memory_snapshot(self):
        segments = [(0, (1, 0), 900, 0), (1, (0, 0), 4, 2), (1, (1, 0), 20, 1)]
        return [
            {"device": device, "segment_pool_id": pool, "total_size": total * MB, "allocated_size": used * MB}
            for device, pool, total, used in segments
        ]


def test_a_gpu_that_torch_does_not_see_says_what_to_install():
    with pytest.raises(WorkloadError, match=r"There is no cuda:99.*CUDA build of torch"):
        create_backend("cuda:99")


def test_the_peak_is_the_chosen_gpus_and_holds_its_graphs_pool(monkeypatch):
    gpus = TwoGpus()
    for name in (name for name in vars(TwoGpus) if not name.startswith("_")):
        checked = create_autospec(getattr(torch.cuda, name), side_effect=getattr(gpus, name))
        monkeypatch.setattr(torch.cuda, name, checked)
    backend = create_backend("cuda:1")
    backend.reset_peak_memory()
    backend.synchronize()
    assert (backend.peak_memory_bytes(), gpus.opened) == ((3 + 19) * MB, {1})


def test_a_ranks_barrier_uses_its_own_gpu_and_not_the_one_with_its_number(monkeypatch, tmp_path):
    """torch's own barrier chooses the device, here for a group that only notes the choice."""
    group = Mock(bound_device_id=None)

    def init_process_group(backend, device_id=None, **options):
        group.bound_device_id = device_id

    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_group", lambda: group)
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    rank = Rank(1, 2, str(tmp_path / "rendezvous"))
    rank.join(rank.device("cuda:2"))
    rank.wait_for_all()
    assert group.barrier.call_args.kwargs["opts"].device == torch.device("cuda:3")


@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch has CUDA kernels")
def test_a_torch_without_the_fused_kernel_is_not_applied():
    with pytest.raises(Unsupported, match="no fused RMSNorm for CUDA"):
        rms_norm.make_ready("cuda")


def test_torch_still_tells_which_devices_have_the_fused_kernel():
    """It has no public way to ask."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert has_kernel("aten::mm", "CPU")
    assert has_kernel(rms_norm._CUDA_KERNEL, "CUDA") == (torch.version.cuda is not None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_self_test_passes_on_a_real_gpu(cli):
    finished = cli("doctor", "--self-test", "--device", "cuda:0")
    assert finished.returncode == 0, finished.stdout
