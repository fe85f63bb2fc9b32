import json

import pytest

from fusebench.config.analyze import AdviceThresholds
from fusebench.profiles import names
from fusebench.profiles.advice.remedies import FOR_INFERENCE, REMEDIES, remedy
from fusebench.profiles.analysis import analyze
from fusebench.worker.optimizations.traits import catalogue
from tests.profiles.captures import EPOCH_US, LEVEL1, OUTPUT, event, kineto, launch, npu_capture

NORM = [
    ("Cast", 2),
    ("Pows", 5),
    ("ReduceMean", 9),
    ("Add", 1),
    ("Rsqrt", 1),
    ("RealDiv", 4),
    ("Mul", 4),
    ("TransData", 2),
]
MATMUL = ("MatMulV2", 100)


def advice_on(path, **limits):
    return {
        advice.rule: advice
        for advice in analyze(path, thresholds=AdviceThresholds(**limits)).devices[0].advice
    }


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("Decomposed RMSNorm", [op_type for op_type, _ in NORM]),
        ("SwiGLU", ["SplitV", "Swish", "Mul"]),
        ("Decomposed rotary embedding", ["Mul", "Slice", "Slice", "Neg", "ConcatD", "Mul", "Add"]),
        ("Decomposed attention", ["BatchMatMul", "Muls", "Cast", "SoftmaxV2", "Cast", "BatchMatMul"]),
        ("Add + LayerNorm", ["Add", "LayerNormV3"]),
        ("Repeated sequence", ["Cos", "Exp"]),
    ],
)
def test_sequences_worth_fusing_are_named(tmp_path, name, types):
    npu_capture(tmp_path, [MATMUL, *((op_type, 10) for op_type in types), ("Conv2D", 50)] * 6)
    (fusion,) = analyze(tmp_path).devices[0].fusions
    assert (fusion.name, fusion.sequence, fusion.count) == (name, types, 6)
    # The longest kernel's work remains, and in attention that of both products.
    remain = 2 if "attention" in name else 1
    assert (fusion.total_us, fusion.gain_us) == (60 * len(types), 60 * (len(types) - remain))


def test_a_sequence_does_not_cross_streams(tmp_path):
    npu_capture(tmp_path, [("Add", 9, {"Stream ID": 1}), ("LayerNormV3", 9, {"Stream ID": 2})])
    assert analyze(tmp_path).devices[0].fusions == []


@pytest.mark.parametrize(
    ("rule", "kernel", "gain_us", "silenced_by"),
    [
        ("ai_cpu", ("Sort", 50, {"Accelerator Core": "AI_CPU"}), 50, {"min_kernel_us": 51}),
        ("cast", ("Cast", 50), 50, {"min_share_pct": 40}),
        ("format", ("TransData", 50), 50, {"min_share_pct": 40}),
        ("unbound", ("Add", 50, {"aiv_vec_ratio": 0.2, "aiv_mte2_ratio": 0.4}), 30, {"bound_ratio": 0.3}),
        ("block_count", ("Add", 50, {"Block Num": 10}), 37.5, {"vector_cores": 10}),
        (
            "alignment",
            (
                "MatMulV3",
                50,
                {
                    "Input Shapes": '"8,100;100,256"',
                    "Input Data Types": "FLOAT16;FLOAT16",
                    "Input Formats": "ND;ND",
                    "aic_mac_ratio": 0.5,
                },
            ),
            25,
            {"bound_ratio": 0.4},
        ),
    ],
)
def test_a_kernel_rule_gives_its_gain_and_obeys_its_threshold(tmp_path, rule, kernel, gain_us, silenced_by):
    npu_capture(tmp_path, [kernel, ("Relu", 100, {"Block Num": 40})], gap_us=0)
    advice = advice_on(tmp_path)[rule]
    assert (advice.at_stake_us, advice.max_gain_us) == pytest.approx((50, gain_us))
    assert advice.max_gain_pct == pytest.approx(gain_us / 1.5)
    assert rule not in advice_on(tmp_path, **silenced_by)


def test_a_healthy_profile_gets_no_advice(tmp_path):
    busy = {"aic_mac_ratio": 0.95, "Block Dim": 24, "OP State": "static", "Accelerator Core": "AI_CORE"}
    npu_capture(tmp_path, [("Conv2D", 100, busy)] * 3)
    (device,) = analyze(tmp_path).devices
    assert (device.advice, device.bottleneck.kind) == ([], "compute")


@pytest.mark.parametrize(
    ("kernels", "gap_us", "kind"),
    [
        ([("Add", 10, {"aiv_mte2_ratio": 0.9, "aiv_vec_ratio": 0.2})] * 2, 1, "memory"),
        ([("Add", 10)] * 2, 100, "host"),
        ([("Add", 10), ("hcom_allReduce_", 50, {"Accelerator Core": "HCCL"})], 1, "communication"),
    ],
)
def test_the_bottleneck_is_the_largest_part(tmp_path, kernels, gap_us, kind):
    assert analyze(npu_capture(tmp_path, kernels, gap_us=gap_us)).devices[0].bottleneck.kind == kind


def test_implausible_counters_are_flagged_and_left_out(tmp_path):
    garbage = ("Eye", 218, {"aiv_time(us)": 115e6, "aiv_vec_ratio": 0.001})
    analysis = analyze(
        npu_capture(tmp_path, [garbage, ("Add", 10, {"aiv_time(us)": 9, "aiv_vec_ratio": 0.9})])
    )
    (device,) = analysis.devices
    assert "implausible" in analysis.notes[0]
    assert [(row.name, row.ratios["vec"]) for row in device.pipes_by_type] == [("Add", 0.9)]
    assert (device.kernel_total_us, device.advice) == (228, [])


def test_environment_and_dynamic_shapes_come_after_advice_with_a_figure(corpus, tmp_path):
    variables = {"ASCEND_LAUNCH_BLOCKING": "1", "ASCEND_GLOBAL_LOG_LEVEL": "3", "HCCL_RDMA_TC": "132"}
    kernels = [(op_type, 5, {"OP State": "dynamic"}) for op_type in ("Cast", "Sort")]
    npu_capture(tmp_path, kernels, gap_us=0, ENV_VARIABLES=variables)
    found = analyze(tmp_path).devices[0].advice
    assert [advice.rule for advice in found] == ["cast", "dynamic_shape", "environment", "environment"]
    assert [advice.title for advice in found[2:]] == ["ASCEND_LAUNCH_BLOCKING", "HCCL_RDMA_TC"]
    gains = [advice.max_gain_us or 0 for advice in analyze(corpus / LEVEL1).devices[0].advice]
    assert gains == sorted(gains, reverse=True)
    compilation = advice_on(corpus / LEVEL1, compile_calls=19)["compilation"]
    assert compilation.at_stake_us == pytest.approx(14049.2, abs=0.1)
    # They are made on the thread that empties torch_npu's queue, which the step seldom waits for.
    assert compilation.max_gain_us < 1000


def test_only_the_clock_under_kernels_counts_as_low(tmp_path):
    npu_capture(tmp_path, [MATMUL, MATMUL], gap_us=100)

    def with_clock(*changes):
        counters = [
            {"ph": "C", "name": "AI Core Freq", "ts": str(EPOCH_US + at), "args": {"MHz": mhz}}
            for at, mhz in changes
        ]
        (tmp_path / OUTPUT / "trace_view.json").write_text(json.dumps(counters))
        return advice_on(tmp_path)

    assert "low_frequency" not in with_clock((0, 1800), (110, 800), (190, 1800))
    assert with_clock((0, 1800), (110, 900))["low_frequency"].max_gain_us == pytest.approx(50)


def test_the_host_is_blamed_for_the_gaps_that_it_causes(tmp_path):
    events = [
        event("ProfilerStep#1", 1, 1000, "user_annotation"),
        event("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 1, 500, "user_annotation"),
        *launch("a", 502, 510, 100),
        event("cudaStreamSynchronize", 505, 110, "cuda_runtime"),
        *launch("b", 640, 650, 100),
        *launch("c", 890, 901, 100),
    ]
    path = kineto(tmp_path / "t.json", events)
    found = advice_on(path)
    gains = {rule: advice.max_gain_us for rule, advice in found.items()}
    # Of the 700 us that are free, 5 pass between a launch and its kernel while the host waits.
    assert gains == {"dataloader": 500, "synchronisation": 40, "dispatch": 155}
    assert "num_workers above 0" in found["dataloader"].change
    assert "dataloader" not in advice_on(path, dataloader_us=501)


def test_a_loader_that_runs_behind_a_busy_device_is_left_alone(tmp_path):
    events = [*launch("a", 1, 5, 30_000), event("enumerate(DataLoader)#next", 10, 20_000, "user_annotation")]
    assert advice_on(kineto(tmp_path / "t.json", events)) == {}


def test_a_gap_before_a_kernel_that_was_long_queued_is_not_the_hosts(tmp_path):
    found = advice_on(kineto(tmp_path / "t.json", [*launch("a", 1, 5, 100), *launch("b", 3, 5105, 100)]))
    assert [(advice.rule, advice.at_stake_us, advice.max_gain_us) for advice in found.values()] == [
        ("unrecorded_work", 5000, None)
    ]


def test_kernels_that_the_host_outlasts_gain_nothing(tmp_path):
    events = [event for at in range(1, 2000, 100) for event in launch("nchwToNhwcKernel", at, at + 5, 20)]
    found = advice_on(kineto(tmp_path / "t.json", events))
    assert (found["format"].at_stake_us, found["format"].max_gain_us) == (400, 20)
    assert "The host bounds the step" in found["format"].evidence


def test_a_kernel_that_two_rules_fit_is_promised_once(tmp_path):
    slack = {"aiv_vec_ratio": 0.2, "Block Num": 10}
    npu_capture(tmp_path, [(op_type, 50, slack) for op_type, _ in NORM], gap_us=0)
    (advice,) = analyze(tmp_path, thresholds=AdviceThresholds(vector_cores=40)).devices[0].advice
    assert (advice.title, advice.max_gain_us) == ("Decomposed RMSNorm", 350)
    assert "`fused_rms_norm`" in advice.change


def test_a_loop_over_one_kernel_is_no_fusion(tmp_path):
    assert analyze(npu_capture(tmp_path, [("Relu", 10)] * 100)).devices[0].fusions == []


@pytest.mark.parametrize(("last", "advised"), [("Relu", True), ("Conv2DBackpropInput", False)])
def test_batch_norm_is_folded_only_in_inference(tmp_path, last, advised):
    npu_capture(tmp_path, [("Conv2D", 50), ("BNInfer", 20), (last, 10)], gap_us=0)
    assert ("batch_norm" in advice_on(tmp_path)) == advised


def test_an_optimizer_that_loops_over_parameters_is_named(tmp_path):
    calls = [event("aten::add_", 2 + 10 * at, 10) for at in range(60)]
    events = [event("Optimizer.step#SGD.step", 1, 602, "user_annotation"), *calls]
    assert "foreach=True" in advice_on(kineto(tmp_path / "t.json", events))["optimizer"].change


def test_memory_has_a_peak_an_owner_and_a_growth(tmp_path):
    events, held = [], 0
    for step in range(4):
        events += [
            event(f"ProfilerStep#{step}", 100 * step, 90),
            event("aten::mm", 100 * step + 1, 50),
            event("aten::empty", 100 * step + 2, 5),
        ]
        for at, megabytes in ((3, 10), (60, -8)):
            held += megabytes
            args = {
                "Bytes": megabytes << 20,
                "Total Allocated": held << 20,
                "Total Reserved": 0,
                "Device Id": -1,
            }
            events.append({"ph": "i", "name": "[memory]", "tid": 1, "ts": 100 * step + at, "args": args})
    (device,) = analyze(kineto(tmp_path / "t.json", events)).devices
    memory = device.memory
    assert (memory.peak_allocated_mb, memory.peak_reserved_mb, memory.growth_mb_per_step) == (16, None, 2)
    assert [(row.name, row.count, row.total_mb) for row in memory.by_operator] == [("aten::mm", 4, 40)]
    assert "memory_growth" in [advice.rule for advice in device.advice]


def test_the_slow_rank_is_the_one_that_the_others_wait_for(tmp_path):
    for rank, computing in enumerate([100, 160, 101]):
        wait = ("hcom_allReduce_", 200 - computing, {"Accelerator Core": "HCCL"})
        npu_capture(tmp_path / f"r{rank}", [("Add", computing), wait], rank=rank)
    assert analyze(tmp_path).slow_rank.rank == 1
    assert analyze(tmp_path, ranks=[0, 2]).slow_rank is None


def test_operators_over_the_threshold_are_listed(tmp_path):
    npu_capture(tmp_path, [("Add", 10), ("Add", 300), ("Mul", 150)])
    (device,) = analyze(tmp_path, thresholds=AdviceThresholds(slow_op_us=200)).devices
    assert [(row.name, row.count, row.total_us) for row in device.over_threshold] == [("Add", 1, 300)]


@pytest.mark.parametrize(
    ("query", "more", "fault", "gain_us"),
    [
        ("2,16,4096,72", {"aic_mac_ratio": 0.25}, "its head size.", 75),
        ("4000,1,2048", {}, "its sequence length.", None),
        ("2,77,16,64", {}, "its head size or sequence length.", None),
        ("4096,1,2048", {}, None, None),
        ("2,16,4096,72", {"aic_mac_ratio": 0.9}, None, None),
        ("4001,16,128", {"Name": "aclnnFlashAttentionVarLenScore"}, None, None),
        ("N/A", {}, None, None),
    ],
)
def test_flash_attention_is_advised_on_where_its_shape_is_unaligned(tmp_path, query, more, fault, gain_us):
    npu_capture(tmp_path, [("FlashAttentionScore", 100, {"Input Shapes": f'"{query};1"', **more})])
    advice = advice_on(tmp_path).get("attention_shape")
    assert (advice is None) == (fault is None)
    if advice:
        assert fault in advice.evidence
        assert (advice.at_stake_us, advice.max_gain_us) == (100, gain_us)


@pytest.mark.parametrize(
    ("rule", "name", "category", "gain_us", "limit"),
    [
        ("gc", "GC", "GC", 500, "gc_us"),
        ("allocation", "AscendCL@aclrtMallocPhysical", None, 500, "allocation_us"),
        ("sync_batch_norm", "SyncBatchNorm", "cpu_op", 500, None),
    ],
)
def test_a_stall_of_the_host_is_advised_on(tmp_path, rule, name, category, gain_us, limit):
    npu_capture(tmp_path, [MATMUL, MATMUL], gap_us=500)
    assert rule not in advice_on(tmp_path)
    events = [event(name, str(EPOCH_US + at), 6000, category) for at in (0, 7000)]
    (tmp_path / OUTPUT / "trace_view.json").write_text(json.dumps(events))
    advice = advice_on(tmp_path)[rule]
    assert (advice.at_stake_us, advice.max_gain_us) == (12_000, gain_us)
    if limit:
        assert rule not in advice_on(tmp_path, **{limit: 12_001})


def test_a_cpu_is_not_advised_to_use_an_rms_norm_that_is_not_fused_there(tmp_path):
    names = ("pow", "mean", "add", "rsqrt", "mul")
    events = [event(f"aten::{name}", 10 * at, 10) for at, name in enumerate(names)]
    advice = advice_on(kineto(tmp_path / "t.json", events))["fusion"]
    assert advice.title == "Decomposed RMSNorm"
    assert advice.change.startswith("Compile this part") and "F.rms_norm" not in advice.change


def test_a_step_that_is_mostly_matrix_products_is_told_so(tmp_path):
    def step(product_us):
        product = event("aten::mm", 0, product_us) | {"args": {"Input type": ["float", "float"]}}
        return kineto(tmp_path / "trace.json", [product, event("aten::gelu", product_us, 1000 - product_us)])

    advice = advice_on(step(790))["matmul_bound"]
    assert "79.0%" in advice.evidence and "bf16" in advice.change
    assert advice.max_gain_us is None
    assert "matmul_bound" not in advice_on(step(400))


@pytest.mark.parametrize(
    ("shapes", "rate", "thin"),
    [
        ("1000,2000;2000,500", "20.0 TFLOP/s (1000x2000 by 2000x500)", False),
        ("1000,2000;500,2000", "20.0 TFLOP/s (1000x2000 by 2000x500)", False),
        ("4,1000,2000;4,2000,500", "80.0 TFLOP/s (4 times 1000x2000 by 2000x500)", False),
        ("2,2000;2000,500", "40.0 GFLOP/s", True),
        # Either axis may be the inner one, and the work differs.
        ("1000,2000;1000,2000", "not known", False),
    ],
)
def test_the_rate_of_products_is_given_where_their_shapes_settle_it(tmp_path, shapes, rate, thin):
    npu_capture(tmp_path, [(*MATMUL, {"Input Shapes": f'"{shapes}"'})])
    advice = advice_on(tmp_path)["matmul_bound"]
    assert rate in advice.evidence
    assert ("larger batch" in advice.change) == thin


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [
        (
            "matmul",
            "Cijk_Ailk_Bjlk_SB_Bias nvjet_tst_64x8 ampere_sgemm_32x128_nn bmm_MxE4m3_t128 aten::_int_mm "
            "triton_tem_fused_addmm_3 marlin::Marlin<half> fused_moe_kernel GroupedMatmul aten::linear",
        ),
        (
            "attention",
            "attn_fwd bwd_kernel_dk_dv fmhaSm100aKernel flashinfer::BatchDecodeWithPagedKVCacheKernel "
            "paged_attention_ll4mi_QKV FusedInferAttentionScore",
        ),
        (
            "convolution",
            "igemm_wrw_gtcx2_nhwc volta_scudnn_128x64_relu miopenSp3AsmConv cutlass_s1688dgrad_optimized "
            "sm80_xmma_fprop_implicit_gemm",
        ),
        ("cast and format", "batched_transpose_16x32_half cudnn::ops::nchwToNhwcKernel<float> TransData"),
        (
            "vector and other",
            "triton_poi_fused_addmm_gelu_1 vllm::reshape_and_cache_flash_kernel split_embedding_forward "
            "cudnn::bn_bw_1C11_kernel_new vllm::_typeConvert at::native::elementwise_kernel<conv_bias>",
        ),
    ],
)
def test_every_vendors_kernels_have_their_class(kind, kernels):
    assert {name: names.class_of(name) for name in kernels.split()} == dict.fromkeys(kernels.split(), kind)


def test_every_remedy_is_in_the_catalogue_and_is_named_only_where_it_suits():
    assert {name for listed in REMEDIES.values() for name in listed} | {*FOR_INFERENCE} <= set(catalogue())
    assert "`channels_last`" in remedy("cuda", ["format"])
    assert "channels_last" not in remedy("npu", ["format"])
    assert remedy("cpu", ["precision"], trains=True) == " In a variant, try `autocast`."
