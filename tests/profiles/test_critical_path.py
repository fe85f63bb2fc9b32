"""Small traces whose critical path can be worked out by hand."""

import pytest

from fusebench.profiles.analysis import analyze
from fusebench.reports import analyze as report
from tests.profiles.captures import event, kineto, launch

STEP = event("ProfilerStep#1", 1000, 1000, "user_annotation")


def on_stream(stream, call, kernel):
    return [call, kernel | {"tid": stream}]


def path_of(tmp_path, *events):
    analysis = analyze(kineto(tmp_path / "t.json", [STEP, *events]))
    path = analysis.devices[0].critical_path
    assert path.length_us == 1000
    return analysis, {share.name: share.total_us for share in path.largest if share.kind != "host"}


def synchronise(start, end):
    return event("cudaDeviceSynchronize", start, end - start, "cuda_runtime")


def test_a_queue_that_the_host_waits_for_is_the_path(tmp_path):
    events = [*launch("a", 1010, 1020, 400), *launch("b", 1030, 1420, 500), synchronise(1040, 1922)]
    analysis, kernels = path_of(tmp_path, *events)
    chain = analysis.devices[0].critical_path.chain
    assert kernels == {"a": 400, "b": 500}
    assert [(link.kind, link.duration_us) for link in chain] == [
        ("host", 10),
        ("launch", 10),
        ("kernel", 400),
        ("kernel", 500),
        ("host", 80),
    ]
    timeline = report.document(analysis).sections[-1].blocks[0]
    assert timeline.layout["yaxis"]["ticktext"][0].endswith("Critical path")
    assert timeline.traces[0]["hovertext"][2] == "a"
    assert timeline.traces[0]["customdata"][2][1].endswith("as: kernel")


def test_kernels_that_a_busy_host_never_waits_for_are_off_the_path(tmp_path):
    events = [event("aten::slow", 1000, 900), *launch("a", 1010, 1020, 300), synchronise(1950, 1952)]
    analysis, kernels = path_of(tmp_path, *events)
    longest = analysis.devices[0].critical_path.largest[0]
    assert (kernels, longest.name, longest.total_us) == ({}, "aten::slow", 900)


@pytest.mark.parametrize(("talks_us", "bound"), [(300, "a"), (900, "ncclKernel_AllReduce")])
def test_of_two_streams_the_one_that_ends_last_bounds_the_step(tmp_path, talks_us, bound):
    talking = on_stream(8, *launch("ncclKernel_AllReduce", 1012, 1020, talks_us))
    end = 1022 + max(talks_us, 600)
    _, kernels = path_of(tmp_path, *launch("a", 1010, 1020, 600), *talking, synchronise(1040, end))
    assert kernels == {bound: max(talks_us, 600)}


def test_the_path_crosses_to_the_stream_that_a_kernel_waited_for(tmp_path):
    waiting = on_stream(8, *launch("b", 1030, 1622, 300))
    _, kernels = path_of(tmp_path, *launch("a", 1010, 1020, 600), *waiting, synchronise(1040, 1925))
    assert kernels == {"a": 600, "b": 300}
