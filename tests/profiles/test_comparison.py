import random

import pytest

from fusebench.errors import InputError
from fusebench.profiles.alignment import matches
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.json_summary import comparison_summary
from fusebench.profiles.sides import ProfileSide, read_side
from tests.profiles.captures import LEVEL1, LEVEL2, OUTPUT, kineto, launch, npu_capture

SIX = [("Pows", 5), ("ReduceMean", 9), ("Add", 1), ("Rsqrt", 1), ("RealDiv", 4), ("Mul", 4)]
FUSED = [("Cast", 2), ("RmsNorm", 7), ("Cast", 1)]
MATMUL = ("MatMulV2", 100)


def compare(baseline, variant):
    return compare_analyses(
        read_side(ProfileSide("baseline", baseline), None), read_side(ProfileSide("variant", variant), None)
    )


def ops_in(comparison):
    rows = comparison_summary(comparison)["ops"]
    return {
        row["op_type"]: (row["baseline_total_us"], row["variant_total_us"], row["delta_us"]) for row in rows
    }


def test_six_operators_became_one_net_of_new_casts_in_captures_of_unequal_length(tmp_path):
    before = npu_capture(tmp_path / "a", *[[MATMUL, *SIX, MATMUL, ("Add", 3), ("Mul", 2)] * 4] * 2)
    after = npu_capture(tmp_path / "b", *[[MATMUL, *FUSED, MATMUL, ("Add", 3), ("Mul", 2)] * 4] * 5)
    comparison = compare(before, after)
    (found,) = comparison.replacements
    assert (found.before, found.after) == ([name for name, _ in SIX], ["Cast", "RmsNorm", "Cast"])
    assert (found.times, found.before_us, found.after_us, found.new_conversions_us, found.saving_us) == (
        4,
        96,
        40,
        12,
        56,
    )
    assert (comparison.baseline_steps, comparison.variant_steps) == (2, 5)
    assert ops_in(comparison)["RmsNorm"] == (0, 140, 140)
    assert sum(row.delta for row in comparison.tables["ops"]) == -56
    assert sum(row.delta for row in comparison.aligned_calls) == -56


@pytest.mark.parametrize("around", [[("Mul", 2)], [("Add", 3)], [("Add", 3), ("Mul", 2)], []])
def test_a_like_named_neighbour_does_not_split_a_replacement(tmp_path, around):
    sides = [
        npu_capture(tmp_path / str(len(norm)), [MATMUL, *around, *norm, *around, MATMUL] * 3)
        for norm in (SIX, FUSED[1:2])
    ]
    (found,) = compare(*sides).replacements
    assert (found.before, found.after, found.times, found.saving_us) == (
        [name for name, _ in SIX],
        ["RmsNorm"],
        3,
        51,
    )


def test_replacements_back_to_back_are_counted_singly(tmp_path):
    sides = [npu_capture(tmp_path / str(len(norm)), [MATMUL, *norm * 2]) for norm in (SIX, FUSED[1:2])]
    (found,) = compare(*sides).replacements
    assert (len(found.before), found.after, found.times) == (6, ["RmsNorm"], 2)


def test_the_alignment_is_a_longest_common_subsequence():
    chance = random.Random(5)
    for _ in range(200):
        a, b = (chance.choices("abcd", k=chance.randrange(25)) for _ in range(2))
        table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
        for i, x in enumerate(a):
            for j, y in enumerate(b):
                table[i + 1][j + 1] = table[i][j] + 1 if x == y else max(table[i][j + 1], table[i + 1][j])
        pairs = matches(a, b)
        assert len(pairs) == table[-1][-1]
        assert all(a[i] == b[j] for i, j in pairs)


def test_the_real_pair_gives_the_vendors_overall_figures_and_every_table(corpus):
    comparison = compare(corpus / LEVEL1, corpus / LEVEL2)
    overall = {row.name: (row.baseline, row.variant) for row in comparison.tables["overall"]}
    # From the OverallMetrics sheet of msprof-analyze 26.2.0.
    assert overall["Computing"] == pytest.approx((8873.756, 8868.240), abs=0.001)
    assert overall["Exposed communication"] == pytest.approx((101963.203, 95962.016), abs=0.001)
    assert overall["Step"] == pytest.approx((136581.009, 129862.875), abs=0.001)
    assert {"ops", "shapes", "operators_device", "modules_device", "allocations", "collectives", "api"} < set(
        comparison.tables
    )
    classes = {row.name: row.baseline for row in comparison.tables["classes"]}
    assert (classes["matmul"], classes["convolution"]) == pytest.approx((997.399, 723.434 + 1085.022))
    (_, start), *parts, (_, end) = comparison.waterfall
    assert start + sum(delta for _, delta in parts) == pytest.approx(end, abs=0.001)
    assert (comparison.replacements, comparison.gaps) == ([], [])


def test_profiles_keyed_differently_give_null_and_not_zero(corpus):
    level0 = compare(corpus / "torch_npu/text-level0-2rank/rank0_ascend_pt", corpus / LEVEL1)
    assert ops_in(level0)["TransData"][::2] == (None, None)
    assert sum(row.delta for row in level0.tables["kernel_names"]) == pytest.approx(8873.737 - 8827.454)
    assert all(row.baseline_count == row.variant_count for row in level0.tables["classes"])
    cuda = compare(corpus / "kineto/alexnet", corpus / LEVEL1)
    assert {delta for _, _, delta in ops_in(cuda).values()} == {None}
    assert sum(row.delta for row in cuda.tables["classes"]) == pytest.approx(8873.737 - 10692)
    conv = next(row for row in cuda.tables["operators_device"] if row.name == "aten::conv2d")
    assert conv.baseline > 0 < conv.variant


def test_an_operator_absent_from_a_cut_off_table_is_unknown(tmp_path):
    before, after = (
        npu_capture(tmp_path / "a", [("Add", 1), ("Mul", 2)]),
        npu_capture(tmp_path / "b", [("Neg", 4), ("Mul", 2)]),
    )
    table = after / OUTPUT / "kernel_details.csv"
    table.write_bytes(table.read_bytes()[:-30])
    comparison = compare(before, after)
    assert ops_in(comparison) == {"Add": (1, None, None), "Mul": (2, None, None), "Neg": (0, 4, 4)}
    assert (comparison_summary(comparison)["complete"], comparison.replacements) == (False, [])


def test_a_side_without_kernels_keeps_the_step_and_marks_operators_unknown(corpus):
    comparison = compare(corpus / LEVEL1, corpus / LEVEL2 / OUTPUT / "step_trace_time.csv")
    assert {row[1:] for row in ops_in(comparison).values()} == {(None, None)}
    assert comparison.tables["overall"][0].delta == pytest.approx(-6718.134)
    assert comparison.gaps


def test_a_missing_rank_is_named_and_left_out_of_both_sums(tmp_path):
    for side, ranks in (("a", [0, 1, 2]), ("b", [0, 2]), ("c", [7, 8])):
        for rank in ranks:
            npu_capture(tmp_path / side / str(rank), [("Add", 10 + (side == "b"))], rank=rank)
    comparison = compare(tmp_path / "a", tmp_path / "b")
    assert (comparison.ranks, ops_in(comparison)) == ([0, 2], {"Add": (20, 22, 2)})
    assert comparison.gaps == ["The variant has no rank 1; it is left out.", "Variant: No capture of rank 1."]
    with pytest.raises(InputError, match="no rank in common"):
        compare(tmp_path / "a", tmp_path / "c")


def test_captures_that_differ_only_in_a_version_are_flagged(tmp_path):
    npus = [npu_capture(tmp_path / version, [("Add", 1)], cann_version=version) for version in ("8.0", "8.3")]
    assert compare(*npus).notes[0].endswith("cann_version 8.0 and 8.3.")
    assert compare(npus[0], npus[0]).notes == []
    gpus = [
        kineto(tmp_path / f"{n}.json", launch("k", 1, 2, 3), cuda_driver_version=n) for n in (12000, 12040)
    ]
    assert compare(*gpus).notes[0].endswith("cuda_driver_version 12000 and 12040.")
