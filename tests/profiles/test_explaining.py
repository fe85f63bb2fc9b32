"""Savings with intervals, on simulated profiles whose truth is known, and the reading of a short profile."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fusebench.errors import InputError
from fusebench.profiles.explaining.changes import changed_inputs, main_changes, replaced
from fusebench.profiles.explaining.savings import savings
from fusebench.profiles.explaining.steps import StepProfile, _launch_times, advice_on, plain_name, read_steps
from fusebench.profiles.tables import UNKNOWN
from tests.profiles.captures import event, kineto, launch

# A step of 30 ms: a few large operators and many small ones.
USUAL_US = dict(enumerate([18_000, 6_000, 3_000, *np.geomspace(600, 5, 27)]))


def simulated(rng, extra_us=None, steps=6):
    """One process: a bias of its own and one for each operator, noise, and preempted calls."""
    truth = {f"op{at}": us for at, us in USUAL_US.items()}
    counts = dict.fromkeys(truth, 20)
    for name, us in (extra_us or {}).items():
        truth[name], counts[name] = truth.get(name, 0) + us, counts.get(name, 0) + 1
    size = (steps, len(truth))
    bias = rng.normal(0, 0.004) + rng.normal(0, 0.004 + 0.2 / np.sqrt(list(truth.values())))
    us = np.array(list(truth.values())) * np.exp(bias + rng.normal(0, 0.01, size))
    us += 3000 * (rng.random(size) < us / 600_000)
    columns = {"step": np.repeat(range(steps), len(truth)), "op_type": [*truth] * steps, "us": us.ravel()}
    operators = pd.DataFrame({**columns, "count": [*counts.values()] * steps})
    return [StepProfile("host", steps, operators, None, None, None, 0)]


def explained(seed, extra_us=None, rounds=3):
    rng = np.random.default_rng(seed)
    return savings([(simulated(rng), simulated(rng, extra_us)) for _ in range(rounds)])


@pytest.mark.parametrize("planted", ["new", "op0"])
def test_a_planted_five_percent_is_named_first_at_its_size(planted):
    firsts = [explained(seed, {planted: 1500}).operators[0] for seed in range(200)]
    assert (
        sum(
            profile.op_type == planted and profile.resolved and abs(profile.saving_us + 1500) < 300
            for profile in firsts
        )
        >= 180
    )


def test_a_control_seldom_names_any_of_its_many_operators():
    assert sum(any(row.resolved for row in explained(seed).operators) for seed in range(200)) <= 10


def test_two_rounds_give_savings_but_name_nothing():
    first = explained(0, {"new": 1500}, rounds=2).operators[0]
    assert (first.op_type, first.ci_low_us, first.ci_high_us, first.resolved) == ("new", None, None, False)


def take(folder, calls, steps=2, **options):
    """Steps of 100 us, after a call outside them."""
    events = [event("aten::warm_up", 0, 50)]
    for number in range(1, steps + 1):
        events += [
            event(f"ProfilerStep#{number}", 100 * number, 100, "user_annotation"),
            *calls(100 * number),
        ]
    return read_steps(kineto(folder / "trace.json", events).parent, steps, **options)


def test_profiling_is_over_once_operators_account_for_a_change_or_are_shown_not_to():
    assert explained(0, {"new": 1500}).settles(-1500)
    assert explained(0).settles(-15_000)
    assert not explained(0).settles(-50)
    assert not explained(0, {"new": 1500}, rounds=2).settles(-1500)


def ranged(name, start, length):
    return event(f"fusebench::{name}", start, length, "user_annotation")


def test_a_cost_that_comes_in_some_steps_only_is_not_trimmed_away(tmp_path):
    before = take(tmp_path / "a", lambda at: [event("aten::mm", at, 50)], steps=5)
    after = take(
        tmp_path / "b",
        lambda at: [event("aten::add", at + 60, 1), *[event("aten::mm", at, 50)] * (at == 100)],
        steps=5,
    )
    assert savings([([before], [after])]).operators[0].saving_us == 40


def test_a_step_without_any_operator_counts_as_a_step(tmp_path):
    before = take(tmp_path / "a", lambda at: [event("aten::mm", at, 50)], steps=4)
    after = take(tmp_path / "b", lambda at: [event("aten::mm", at, 50)] * (at == 200), steps=4)
    assert savings([([before], [after])]).operators[0].saving_us == 37.5


def test_calls_are_matched_within_their_module(tmp_path):
    def step(norm):
        return lambda at: [
            ranged("module::Net", at, 90),
            ranged("module::Net/norm", at + 1, 30),
            *norm(at),
            event("aten::mul", at + 40, 20),
        ]

    before = take(
        tmp_path / "a", step(lambda at: [event("aten::pow", at + 2, 8), event("aten::mul", at + 12, 9)])
    )
    after = take(
        tmp_path / "b",
        step(lambda at: [ranged("module::Net/norm/Fused", at + 2, 9), event("rms", at + 3, 5)]),
    )
    (found,) = replaced([before], [after])
    assert (found["before"], found["after"], found["modules"]) == (
        ["aten::pow", "aten::mul"],
        ["rms"],
        ["norm"],
    )
    assert (found["times"], found["saving_us"]) == (1, 12)


def test_a_target_is_its_outermost_range_or_the_kernels_launched_inside_it_if_they_last_longer(tmp_path):
    def targets(at):
        return [ranged("target", at + 10, 30), ranged("target", at + 11, 20)]

    host = take(tmp_path / "a", lambda at: [*targets(at), event("aten::pow", at + 12, 8)])
    short, long = (
        take(
            tmp_path / f"b{kernel_us}",
            lambda at, kernel_us=kernel_us: [
                *targets(at),
                *launch("inside", at + 12, at + 40, kernel_us),
                *launch("outside", at + 5, at + 15, 20),
            ],
        )
        for kernel_us in (7, 45)
    )
    assert (host.target_us, host.step_us, short.target_us, long.target_us) == (30, 100, 30, 45)
    assert set(host.operators["op_type"]) == {"aten::pow"}
    assert take(tmp_path / "c", lambda at: [event("aten::pow", at, 8)]).target_us is None


def test_another_type_and_batch_are_shown(tmp_path):
    def product(rows, kind):
        inputs = {"Input Dims": [[rows, 64], [64, 32]], "Input type": [kind, kind]}
        return lambda at: [event("aten::mm", at, 50) | {"args": inputs}]

    rows = changed_inputs(
        take(tmp_path / "a", product(8, "float")), take(tmp_path / "b", product(16, "c10::BFloat16"))
    )
    assert [(row["baseline_shapes"], row["variant_shapes"]) for row in rows] == [
        ("8,64;64,32", "16,64;64,32")
    ]
    kind, size = main_changes(rows, 50)
    assert "bfloat16 where the baseline has float32" in kind and "2 times as long" in size


def _rotated(step):
    return pd.concat([step[2:], step[:2]])


def test_a_programs_step_is_one_pass_of_its_loop_on_a_mean_rank(tmp_path):
    events = [event("aten::init", 30 * at, 25) for at in range(40)]
    for start in range(5000, 13_000, 1000):
        events += [event("aten::mm", start + 100 * layer, 80) for layer in range(6)]
        events.append(event("aten::loss", start + 700, 50))
    for rank in range(2):
        kineto(tmp_path / f"rank{rank}.pt.trace.json", events, distributedInfo={"rank": rank})
    found = read_steps(tmp_path, 1, loop_us=900)
    means = found.operators.groupby("op_type")["us"].sum() / found.step_count
    assert (means.to_dict(), found.step_us) == ({"aten::mm": 480, "aten::loss": 50}, 1000)
    shifted = replace(
        found, calls=found.calls.groupby("step", group_keys=False)[[*found.calls]].apply(_rotated)
    )
    assert replaced([found], [shifted], cyclic=True) == []
    assert not any("aten::init" in advice.evidence for advice in advice_on(tmp_path, 900)[0])
    with pytest.raises(InputError, match="no loop"):
        read_steps(tmp_path, 1, loop_us=50_000)


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("cpp_fused_add_mean_mul_pow_rsqrt_12", "compiled::add_mean_mul_pow_rsqrt"),
        ("triton_red_fused__to_copy_add_log1p_3", "compiled::to_copy_add_log1p"),
        ("cpp_fused_add_exp2_log10_mul_0", "compiled::add_exp2_log10_mul"),
        ("triton_poi_fused_add_7_0d1d2de", "compiled::add"),
        ("triton_poi_fused_0", "compiled::kernel"),
        ("## Call CompiledFxGraph f3ab ##", "compiled code, between its kernels"),
        ("aten::mm", "aten::mm"),
    ],
)
def test_a_compiled_kernel_is_named_by_what_it_fuses(name, plain):
    assert plain_name(name) == plain


def test_a_kernel_with_no_known_launch_is_in_the_phase_of_the_kernel_before_it():
    launches, starts = np.array([UNKNOWN, 20, UNKNOWN, 10]), np.array([500, 900, 5, 100])
    assert _launch_times(launches, starts).tolist() == [10, 20, 5, 10]
