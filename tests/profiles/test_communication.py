"""Collectives count once and never as computing; slow links and late ranks are named."""

import json

import pytest

from fusebench.profiles.analysis import analyze
from fusebench.reports import analyze as report
from tests.profiles.captures import LEVEL1, OUTPUT, compared, event, kineto, launch, npu_capture

HCCL = {"Name": "hcom_allReduce__123_0_1", "Accelerator Core": "HCCL"}


def collectives_of(path):
    (device,) = analyze(path).devices
    return device, {row.name: (row.count, round(row.total_us, 1)) for row in device.collectives}


@pytest.mark.parametrize("case", ["hccl-aicpu-as-compute", "hccl-aiv-twice"])
def test_hccls_own_kernels_are_one_collective_each(cases, case):
    device, found = collectives_of(cases / "profiles" / case)
    assert found == {"hcom_allReduce_": (3, 1800)}
    assert (device.all_steps.computing_us, device.all_steps.exposed_us) == (900, 1800)


@pytest.mark.parametrize("case", ["moe-dispatch-as-memory", "gloo-as-compute"])
def test_an_experts_dispatch_and_gloo_make_a_step_communication_bound(cases, case):
    assert collectives_of(cases / "profiles" / case)[0].bottleneck.kind == "communication"


def test_a_custom_all_reduce_counts_beside_nccls(cases):
    _, found = collectives_of(cases / "profiles/gpu-collectives-as-compute")
    assert sum(count for count, _ in found.values()) == 74
    assert found["multimem_all_reduce_kernel"] == (73, 2119.5)


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("void deep_ep::intranode::dispatch<8, 768>(int4*)", True),
        ("void deep_ep::internode::notify_dispatch<false, 2>(int const*)", True),
        ("void deep_ep::internode_ll::combine<3, 10>(void*)", True),
        ("rcclGenericKernel<1, false>", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>(RankData*)", True),
        ("triton_poi_fused_all_reduce_add_0", False),
        ("void at::native::reduce_kernel<512, 1>(ReduceOp)", False),
    ],
)
def test_a_kernel_is_communication_by_its_library_and_not_by_a_word(tmp_path, name, communicates):
    (device,) = analyze(
        kineto(tmp_path / "t.json", launch("gemm", 10, 20, 5) + launch(name, 12, 25, 40))
    ).devices
    assert device.all_steps.exposed_us == 40 * communicates


def test_an_unknown_kernel_is_communication_if_a_collective_launched_it(tmp_path):
    events = [event("c10d::allreduce_", 9, 5), *launch("vendor_kernel_7", 10, 20, 40)]
    assert analyze(kineto(tmp_path / "t.json", events)).devices[0].all_steps.exposed_us == 40


def test_a_transit_of_nothing_is_taken_from_the_links_that_moved_the_bytes(tmp_path):
    folder = npu_capture(tmp_path, [("Add", 10), ("hcom_allReduce_", 1000, HCCL)])
    call = {
        "Communication Time Info": {"Elapse Time(ms)": 1, "Wait Time(ms)": 0.25, "Transit Time(ms)": 0},
        "Communication Bandwidth Info": {"HCCS": {"Transit Size(MB)": 10, "Transit Time(ms)": 0.5}},
    }
    steps = {"step1": {"collective": {f"{HCCL['Name']}@123": call}}}
    (folder / OUTPUT / "communication.json").write_text(json.dumps(steps))
    whole, link = analyze(folder).devices[0].traffic
    assert (whole.wait_us, whole.transit_us, whole.idle_us, link.gb_per_s) == (250, 500, 250, 20)


def four_ranks(folder, op_type="Sort"):
    """Rank 2 sorts while the others wait, and its link to rank 3 has half the speed."""
    for rank in range(4):
        sorts_us = 700 * (rank == 2)
        work = [("MatMul", 100), *[(op_type, sorts_us)] * (rank == 2)]
        kernels = [*work, ("hcom_allReduce_", 1000 - sorts_us, HCCL)]
        own = npu_capture(folder / f"{rank}_ascend_pt", kernels, rank=rank, gap_us=0)
        links = {
            f"{rank}-{to}": {
                "Transport Type": "LOCAL" if to == rank else "HCCS",
                "Transit Size(MB)": 2,
                "Transit Time(ms)": 0.2 if (rank, to) == (2, 3) else 0.1,
            }
            for to in range(4)
        }
        matrix = {"step1": {"collective": {"allreduce-top1@123": links, "allreduce-total@123": links}}}
        (own / OUTPUT / "communication_matrix.json").write_text(json.dumps(matrix))
    return folder


def test_the_slow_link_and_the_late_rank_are_named_with_what_it_did(tmp_path):
    analysis = analyze(four_ranks(tmp_path))
    assert [(link.source_rank, link.target_rank, link.gb_per_s) for link in analysis.links if link.slow] == [
        (2, 3, 10)
    ]
    assert (len(analysis.links), {link.size_mb for link in analysis.links}) == (12, {2})
    (call,) = analysis.long_collectives
    assert (call.late_rank, call.wait_us, call.ranks) == (2, 700, 4)
    assert "Sort (700 us)" in call.doing
    said = {
        getattr(part, "heading", ""): part
        for part in report.document(analysis, brief=True).sections[0].blocks
    }
    assert said["Slow links"].text == "rank 2 to rank 3 (HCCS): 10.0 GB/s, 50% of the speed of like links."
    assert "Sort" in said["Late: rank 2"].text
    drawn = {
        getattr(block, "title", ""): block
        for part in report.document(analysis).sections
        for block in part.blocks
    }
    assert drawn["Bandwidth between ranks: HCCS"].traces[0]["z"][2] == [20, 20, None, 10]


def test_a_replacement_is_found_on_any_rank(tmp_path):
    (found,) = compared(four_ranks(tmp_path / "a"), four_ranks(tmp_path / "b", "TopK")).replacements
    assert (found.before, found.after, found.where) == (["Sort"], ["TopK"], ["rank 2"])


def test_a_capture_that_names_no_rank_still_has_its_links(tmp_path):
    folder = four_ranks(tmp_path) / "2_ascend_pt"
    (folder / "profiler_info.json").unlink()
    assert [(link.source_rank, link.gb_per_s) for link in analyze(folder).links] == [
        (None, 20),
        (None, 20),
        (None, 10),
    ]


def test_real_bandwidths_are_the_profilers_own(corpus):
    matrix = json.loads((corpus / LEVEL1 / OUTPUT / "communication_matrix.json").read_text())
    (total,) = (links for name, links in matrix["step50"]["collective"].items() if "-total" in name)
    ours = [link.gb_per_s for link in analyze(corpus / LEVEL1).links]
    assert ours == pytest.approx([total[f"0-{to}"]["Bandwidth(GB/s)"] for to in range(1, 8)], abs=1e-3)
