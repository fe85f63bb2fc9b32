"""Advice on other people's captures, and what must hold of it on any capture."""

import random

import pytest

from fusebench.profiles.analysis import analyze
from tests.profiles.captures import EPOCH_US, LEVEL1, event, kineto, launch, real_captures, write_csv
from tests.profiles.test_advice import NORM, advice_on

SLACK_US = 0.01


def assert_gains_fit(device):
    gains = [advice.max_gain_us for advice in device.advice if advice.max_gain_us is not None]
    assert all(gain >= 0 for gain in gains)
    assert sum(advice.max_gain_pct or 0 for advice in device.advice) <= 100 + SLACK_US
    assert all((advice.max_gain_us or 0) <= (advice.at_stake_us or 0) + SLACK_US for advice in device.advice)
    if device.all_steps:
        assert sum(gains) <= device.all_steps.whole_us + SLACK_US
    if (path := device.critical_path) and device.kind != "host":
        host_rules = (
            "dataloader",
            "gc",
            "compilation",
            "allocation",
            "copies",
            "synchronisation",
            "dispatch",
        )
        promised = {"kernel": 0, "collective": 0, "host": 0}
        for advice in device.advice:
            part = (
                "host"
                if advice.rule in host_rules
                else "collective"
                if advice.rule == "communication"
                else "kernel"
            )
            promised[part] += advice.max_gain_us or 0
        others = path.length_us - path.parts_us["kernel"] - path.parts_us["collective"]
        for part, most in {**path.parts_us, "host": others}.items():
            assert promised.get(part, 0) <= most + SLACK_US, part


def test_on_every_real_capture_the_gains_together_fit_the_step_and_its_path(corpus, cases):
    devices = real_captures(corpus, cases)
    assert sum(bool(device.advice) for device in devices) > 30
    for device in devices:
        assert_gains_fit(device)


def random_npu_table(rng, path):
    types = [*(op_type for op_type, _ in NORM), "MatMulV2", "Swish", "Sort", "hcom_allReduce_"]
    rows = []
    for stream in range(rng.randint(1, 3)):
        now = rng.randint(0, 300)
        for op_type in rng.choice([types, rng.choices(types, k=8)]) * 6:
            duration = rng.choice([1, 30, 200])
            core = {"hcom_allReduce_": "HCCL", "Sort": "AI_CPU"}.get(op_type, "AI_VECTOR_CORE")
            times = {
                "Step Id": now // 2000,
                "Start Time(us)": f"{EPOCH_US + now}.001",
                "Duration(us)": duration,
            }
            ratios = {f"aiv_{pipe}_ratio": round(rng.random(), 2) for pipe in ("vec", "scalar", "mte2")}
            kernel = {"Name": op_type, "Type": op_type, "Accelerator Core": core, "Stream ID": stream}
            rows.append(kernel | times | ratios | {"Block Num": rng.choice([7, 40])})
            now += duration + rng.choice([0, 2, 150])
    return write_csv(path / "kernel_details.csv", rows)


def random_trace(rng, path):
    on_device, events, now, free_from = rng.random() < 0.7, [], 1, {7: 0, 8: 0}
    operators = ["pow", "mean", "add", "rsqrt", "mul", "mm", "_to_copy", "silu", "mul"]
    for step in range(rng.randint(1, 3)):
        began = now
        events.append(
            event("enumerate(DataLoader)#next", now, wait := rng.choice([5, 3000]), "user_annotation")
        )
        now += wait
        for name in operators * 3:
            events.append(event(f"aten::{name}", now, spent := rng.choice([5, 60])))
            if on_device:
                stream, duration = rng.choice([7, 7, 8]), rng.choice([2, 40, 400])
                start = max(now + 4, free_from[stream])
                call, kernel = launch(
                    rng.choice([name] * 9 + ["ncclKernel_AllReduce"]), now + 1, start, duration
                )
                events += [call, kernel | {"tid": stream}]
                free_from[stream] = start + duration
            now += spent + rng.choice([1, 30])
            if on_device and rng.random() < 0.1:
                wait = max(max(free_from.values()) - now, 0) + 2
                events.append(event("cudaDeviceSynchronize", now, wait, "cuda_runtime"))
                now += wait
        events.append(event(f"ProfilerStep#{step}", began, now - began, "user_annotation"))
    return kineto(path / "t.json", events)


@pytest.mark.parametrize("generate", [random_npu_table, random_trace])
def test_on_generated_captures_the_gains_together_fit_the_step_and_its_path(tmp_path, generate):
    rules = set()
    for seed in range(10):
        (device,) = analyze(generate(random.Random(seed), tmp_path)).devices
        assert_gains_fit(device)
        rules |= {advice.rule for advice in device.advice}
    assert len(rules) >= 4


def test_a_step_that_waits_for_data_is_told_so_first_and_not_once_it_has_workers(cases):
    slow, fast = (advice_on(cases / f"profiles/step-omits-data-wait/workers{n}.json.gz") for n in (0, 4))
    assert next(iter(slow)) == "dataloader"
    assert 30 < slow["dataloader"].max_gain_pct < 40
    assert "dataloader" not in fast


def test_a_replayed_graph_of_products_is_advised_neither_fusion_nor_graph_mode(cases):
    (device,) = analyze(cases / "profiles/fusion-advice-in-graph").devices
    products, replay = device.advice
    assert (products.rule, replay.rule, device.fusions) == ("matmul_bound", "graph_replay", [])
    # Triton's products are 67% of it, and those of AMD's library the rest.
    assert "They bound 78.5%" in products.evidence and "quantised already" in products.change
    assert "1 time." in replay.evidence and "busy for 99.8%" in replay.evidence
    assert not any(call.operator.startswith("execute_") for call in device.largest_calls)


def test_graphs_whose_kernels_are_missing_do_not_make_the_host_look_slow(cases):
    assert list(advice_on(cases / "profiles/graph-replays-unrecorded")) == ["graph_replay"]
    advice = advice_on(cases / "profiles/overlapping-steps")
    # Of 830,862 us of free time, that in which work was queued is not the host's.
    assert advice["unrecorded_work"].at_stake_us + advice["dispatch"].max_gain_us <= 830_862


def test_kernels_that_run_beside_others_gain_only_what_they_alone_cover(cases):
    (device,) = analyze(cases / "profiles/gain-over-100/pypto_scheduler.csv").devices
    scheduler = next(advice for advice in device.advice if advice.rule == "ai_cpu")
    assert scheduler.max_gain_pct == pytest.approx(2.8, abs=0.05)
    assert scheduler.change.startswith("Leave them")
    (device,) = analyze(cases / "profiles/gain-over-100/op_summary_20260716130245.csv").devices
    assert (device.advice, device.fusions) == ([], [])


def test_a_scalar_bound_kernel_is_advised_on_and_its_rewrite_is_not(cases):
    before, after = (
        advice_on(cases / f"profiles/scalar-bound-no-advice/{n}.csv") for n in ("before", "after")
    )
    assert list(before) == ["scalar_bound"]
    assert "never uses the cube" in before["scalar_bound"].change
    assert list(after) == ["dispatch"]


def test_amds_kernels_have_their_classes_and_their_rate(cases):
    (device,) = analyze(cases / "profiles/rocm-classes").devices
    classes = {row.name: round(row.total_us) for row in device.by_class}
    assert (classes["matmul"], classes["attention"]) == (8030, 3684)
    assert "547.7 TFLOP/s" in device.advice[0].evidence


@pytest.mark.parametrize(
    "case", ["hccl-aicpu-as-compute", "hccl-aiv-twice", "moe-dispatch-as-memory", "gloo-as-compute"]
)
def test_a_collective_is_advised_on_as_communication_and_never_as_a_kernel(cases, case):
    found = advice_on(cases / "profiles" / case)
    assert next(iter(found)) == "communication"
    assert set(found) <= {"communication", "dispatch"}


def test_statistics_alone_name_the_experts_dispatch_and_promise_nothing(corpus):
    (advice,) = advice_on(corpus / "torch_npu/vllm-moe-op-statistic").values()
    assert "MoeDistributeDispatchV2" in advice.evidence
    assert (advice.rule, advice.max_gain_us) == ("communication", None)


def test_a_training_step_on_ascend_gets_its_causes_in_order(corpus):
    found = advice_on(corpus / LEVEL1)
    assert list(found)[:3] == ["communication", "dispatch", "copies"]
    assert "move data for 3,683 of their 105,992 us" in found["communication"].evidence


def test_a_loss_over_a_large_vocabulary_is_found(corpus):
    found = advice_on(corpus / "torch_npu/qwen3-4rank-cann83/rank_2_ascend_pt")
    assert list(found)[:3] == ["communication", "dispatch", "fusion"]
    assert "npu_cross_entropy_loss" in found["fusion"].change and "151936" in found["alignment"].evidence
