import math
import random
from dataclasses import replace
from statistics import fmean

import pytest

from fusebench.config.loading import config_from_data, load_config
from fusebench.config.measure import Measure
from fusebench.measure.turns import Round, SequentialTest
from fusebench.tune import costs
from fusebench.tune.confirmation import worth_confirming
from fusebench.tune.search import next_candidates
from fusebench.tune.space import Choice, choices_of, compiles, labels_of, variant_of
from fusebench.tune.state import SearchState, TrialResult
from fusebench.tune.surrogate import Surrogate
from tests.tune.simulated import (
    COMPILE,
    HALF,
    INT8,
    KERNEL,
    LAYOUT,
    SIZES,
    SLOW_START,
    at_random,
    chosen,
    own,
    random_space,
    search,
    whole_space,
)


def times(**effects):
    return lambda labels: math.prod(effects.get(label, 1) for label in labels)


def test_it_ends_near_the_best_of_a_whole_space_in_a_third_of_the_time():
    near = 0
    for seed in range(100):
        choices, truth = random_space(seed)
        best, whole_s = whole_space(choices, truth)
        state = search(choices, truth, seed, budget_s=whole_s / 3)
        assert "wrong" not in chosen(state)
        near += truth(chosen(state)) <= 1.03 * best
    assert near >= 95


def test_it_beats_random_search_at_equal_cost():
    leads = []
    for seed in range(40):
        choices, truth = random_space(seed)
        ours = search(choices, truth, seed, budget_s=200)
        rival = search(choices, truth, seed, budget_s=ours.spent_s, propose=at_random)
        leads.append(math.log(truth(chosen(rival)) / truth(chosen(ours))))
    assert fmean(leads) > 0.03
    assert sum(lead < -0.03 for lead in leads) <= 2


def test_among_twenty_changes_that_do_nothing_a_gain_is_seldom_claimed():
    choices, claims = [own(f"null {number}") for number in range(20)], 0
    for seed in range(40):
        noise = (0.01, 0.03)[seed % 2]
        if worth_confirming(search(choices, times(), seed, budget_s=170, noise=noise)):
            rng, tally = random.Random(seed), SequentialTest(Measure())
            while not tally.done:
                bias = math.exp(rng.gauss(0, noise))
                steps_s = [[side * rng.gauss(0.03, 0.0005) for _ in range(40)] for side in (1, bias)]
                tally.add(Round(*steps_s, [0.06 * turn for turn in range(40)], 2.5))
            claims += tally.verdict == "faster"
    assert claims <= 2


def test_the_search_ends_when_no_gain_is_worth_a_recipe_but_still_adds_small_ones_up():
    choices = [own(f"c{number}") for number in range(20)]
    assert fmean(len(search(choices, times(), seed, 2000, noise=0.004).trials) for seed in range(4)) < 50
    small = times(c0=0.988, c1=0.988, c2=0.988)
    assert all(chosen(search(choices, small, seed, 2000, 0.004)) >= {"c0", "c1", "c2"} for seed in range(4))


def test_each_flag_is_tried_before_a_second_value_and_on_top_of_the_best():
    values = {"--slots": ["8", "4", "2"], "--batch": ["512", "16"]}
    choices = [
        Choice(f"{flag} {value}", own=True, params={"args": []}, args=[flag, value], axis=flag)
        for flag in values
        for value in values[flag]
    ]

    def truth(labels):
        slots = any(label.startswith("--slots") for label in labels)
        return 0.75 if slots and "--batch 512" in labels else 0.97 if slots else 1

    state = search(choices, truth, noise=0.002)
    assert [trial.labels for trial in state.trials[:2]] == [["--slots 8"], ["--batch 512", "--slots 8"]]
    assert truth(chosen(state)) == 0.75 and not state.untried


def test_a_kernel_that_blocks_the_compiler_is_left_out():
    def truth(labels):
        return 0.85 if {"kernel", "compile"} <= labels else times(kernel=0.9, compile=0.7)(labels)

    assert chosen(search([KERNEL, COMPILE], truth)) == {"compile"}


def test_a_choice_that_pays_only_under_the_compiler_is_found():
    def truth(labels):
        return 0.6 if {"layout", "compile"} <= labels else times(layout=1.02, compile=0.8)(labels)

    assert chosen(search([LAYOUT, COMPILE], truth)) == {"layout", "compile"}


def test_int8_that_loses_by_itself_is_still_tried_compiled():
    def truth(labels):
        return 0.4 if {"int8", "compile"} <= labels else times(int8=2, compile=0.8)(labels)

    assert chosen(search([INT8, KERNEL, COMPILE], truth, budget_s=150)) - {"kernel"} == {"int8", "compile"}


def test_weak_candidates_get_one_trial_and_close_ones_more():
    settings = [Choice(label, env={"SETTING": label}, own=True) for label in ("weak", "good", "as_good")]
    repeated = 0
    for seed in range(10):
        state = search(settings, times(weak=1.2, good=0.8, as_good=0.802), seed, noise=0.015)
        trials = {labels_of(candidate)[0]: len(tried.trials) for candidate, tried in state.tried.items()}
        assert trials["weak"] == 1
        repeated += trials["good"] + trials["as_good"] > 2
    assert repeated >= 6


def test_a_compiler_that_fails_in_company_is_tried_alone():
    def truth(labels):
        return "wrong" if len(labels) > 1 else times(half=0.9, compile=0.5)(labels)

    assert chosen(search([HALF, COMPILE], truth)) == {"compile"}


@pytest.mark.parametrize("hanging", [own("hang"), Choice("hang", COMPILE.optimizations)])
def test_a_hang_costs_one_trial_and_leaves_time_for_the_rest(hanging):
    state = search([hanging, KERNEL], lambda labels: "timed_out" if "hang" in labels else 0.8)
    assert sum(trial.outcome == "timed_out" for trial in state.trials) == 1
    assert chosen(state) == {"kernel"}


def test_many_cheap_choices_do_not_keep_the_compiler_from_its_turn():
    choices = [*(own(f"null {number}") for number in range(40)), COMPILE]
    state = search(choices, times(compile=0.7), budget_s=200)
    assert "compile" in chosen(state)
    assert state.spent_s <= 200
    assert state.untried


def test_a_compiler_that_does_not_fit_the_budget_is_not_started():
    state = search([COMPILE, KERNEL], times(kernel=0.9), budget_s=25)
    assert (chosen(state), state.untried) == ({"kernel"}, [COMPILE])


def test_time_is_kept_for_confirming_a_recipe_that_compiles_in_every_process():
    for budget_s in (100, 150, 300):
        state = search(
            [HALF, KERNEL, LAYOUT, SLOW_START], times(half=0.5, **{"slow start": 0.7}), 0, budget_s
        )
        best = frozenset(choice for choice in state.choices if choice.label in chosen(state))
        assert state.spent_s + costs.confirmation_s(state, best) <= 2 * budget_s
    assert SLOW_START in best


def test_several_devices_shorten_the_search_and_still_combine_what_they_find():
    choices, truth = [own(label) for label in "abcd"], times(a=0.9, c=0.8)
    alone, four = (search(choices, truth, noise=0.001, slots=slots) for slots in (1, 4))
    assert chosen(alone) == chosen(four) == {"a", "c"}
    assert four.spent_s < alone.spent_s


@pytest.mark.parametrize("most", [0.97, 0.8, 0.25])
def test_a_wrong_precision_is_bisected_to_the_largest_share_that_is_right(most):
    def truth(labels):
        (label,) = labels
        share = float(label.partition("share ")[2].rstrip(")") or 1)
        return "wrong" if share > most else 1 - share / 2

    state = search([Choice("autocast (bf16)", [{"name": "autocast", "dtype": "bf16"}])], truth, noise=0.001)
    assert chosen(state) == {f"autocast (bf16, share {most})"}
    assert len(state.tried) == 4


DECODER = Choice("decoder", [{"name": "static_cache"}])
LOOKUP = Choice("lookup", [{"name": "prompt_lookup"}])


def test_a_compiled_decoding_step_is_combined_with_the_rest_and_takes_the_other_compilers_place():
    choices = [SLOW_START, COMPILE, KERNEL, LAYOUT, HALF, INT8, LOOKUP, DECODER]
    state = search(choices, times(decoder=0.3, int8=0.6, lookup=0.8, half=1.1), budget_s=300)
    assert chosen(state) == {"decoder", "int8", "lookup"}
    assert state.outdone == [SLOW_START, COMPILE]


def test_the_other_compilers_are_tried_where_no_decoding_step_applies():
    state = search([COMPILE, DECODER], lambda labels: "not_applied" if "decoder" in labels else 0.5)
    assert chosen(state) == {"compile"} and not state.outdone


@pytest.mark.parametrize("most", [0.88, 0.8, 0.45])
def test_a_lossy_setting_is_bisected_either_way_to_the_boldest_that_is_right(most):
    def truth(labels):
        skip = sum(float(label.partition("skip ")[2].rstrip(")") or 0) for label in labels)
        return "wrong" if skip > most else (1 - skip) * (0.5 if "half" in labels else 1)

    skipping = Choice("skip_steps (skip 0.72)", [{"name": "skip_steps", "skip": 0.72}])
    state = search([HALF, skipping], truth, noise=0.001)
    assert chosen(state) == {"half", f"skip_steps (skip {most})"}
    assert sum(len(candidate) == 1 for candidate in state.tried) <= 5


def test_a_pipelines_fewer_steps_and_quicker_scheduler_are_bisected_too_and_can_win():
    def truth(labels):
        (label,) = labels
        if label.startswith("skip_steps"):
            return "wrong"
        steps = int(label.split()[0])
        return steps / 50 if steps >= (10 if "DPM" in label else 25) else "wrong"

    choices, _ = choices_of(load_config("ddpm-cifar10", flow="tune"), "cpu")
    state = search([choice for choice in choices if choice.calls_left < 1], truth, noise=0.001)
    assert chosen(state) == {"10 steps of DPMSolverMultistepScheduler"}
    winner = variant_of("-", Surrogate(state).ranking()[0])
    assert winner.params == {"scheduler": "DPMSolverMultistepScheduler", "steps": 10}
    assert winner.accuracy.closeness is False
    assert ["25 steps"] in map(labels_of, state.passed)


def whole_catalogue(device):
    accuracy = {"quality": {"function": "math:dist", "max": 1}}
    data = {"flow": "tune", "name": "t", "workload": {}, "tune": {"allow": "lossy"}, "accuracy": accuracy}
    return [choice for choice in choices_of(config_from_data(data), device)[0] if not choice.generates]


def only(effects):
    return lambda labels: times(**effects)(labels) if labels <= effects.keys() else "not_applied"


def test_on_a_cpu_a_runtime_is_the_first_compiler_and_its_int8_is_joined_with_skipping_the_padding():
    effects = {"openvino (bf16)": 0.3, "openvino (bf16, int8)": 0.2, "skip_padding": 0.6}
    state = search(whole_catalogue("cpu"), only(effects), budget_s=250)
    assert labels_of(next(filter(compiles, state.tried))) == ["openvino (bf16)", "skip_padding"]
    assert chosen(state) == {"openvino (bf16, int8)", "skip_padding"}


def test_int8_that_is_wrong_in_all_layers_is_tried_on_fewer_although_padding_is_the_larger_gain():
    fewer = "openvino (fp32, int8, share 0.7)"
    effects = {"openvino (fp32)": 0.9, fewer: 0.7, "skip_padding": 0.6, "int8_weights (weights_only)": 1.04}
    timed = only(effects)

    def truth(labels):
        is_bold = any(label.startswith("openvino (fp32, int8") and label not in effects for label in labels)
        return "wrong" if is_bold else timed(labels)

    state = search(whole_catalogue("cpu"), truth, budget_s=400)
    assert chosen(state) == {fewer, "skip_padding"}
    assert not any(
        compiles(tried) and "int8_weights (weights_only)" in labels_of(tried) for tried in state.tried
    )


def test_two_large_gains_are_joined_before_another_runtime_is_exported():
    timed = {"onnxruntime": (1.06, 45), "onnxruntime (int8)": (0.63, 50), "skip_padding": (0.59, 22)}
    trials = [TrialResult([label], "timed", s, math.log(ratio), 1e-4) for label, (ratio, s) in timed.items()]
    choices = [choice for choice in whole_catalogue("cpu") if choice.label in [*timed, "openvino (fp32)"]]
    state = SearchState(choices, replace(SIZES, step_s=3.5), budget_s=300, spent_s=188, trials=trials)
    assert list(map(labels_of, next_candidates(state))) == [["onnxruntime (int8)", "skip_padding"]]


def test_a_runtime_is_first_tried_with_the_skipping_of_steps_that_has_passed():
    labels = ["openvino (fp32)", "skip_steps (skip 0.72)"]
    choices = [choice for choice in whole_catalogue("cpu") if choice.label in labels]
    trials = [TrialResult(labels[1:], "timed", 80, math.log(0.28), 1e-4)]
    state = SearchState(choices, replace(SIZES, step_s=5), budget_s=600, spent_s=200, trials=trials)
    assert labels in map(labels_of, next_candidates(state, 2))


def test_a_change_that_would_push_a_large_gain_out_comes_after_a_second_runtime():
    skipping, rest = "skip_steps (skip 0.72)", ["openvino (fp32)", "step_cache (threshold 0.2)"]
    choices = [
        choice for choice in whole_catalogue("cpu") if choice.label in [skipping, "onnxruntime", *rest]
    ]
    trials = [
        TrialResult([skipping], "timed", 40, math.log(0.28), 1e-4),
        TrialResult(["onnxruntime", skipping], "timed", 115, math.log(0.21), 1e-4),
    ]
    state = SearchState(choices, replace(SIZES, step_s=5), budget_s=1200, spent_s=300, trials=trials)
    order = [labels_of(candidate) for candidate in next_candidates(state, 9)]
    assert order.index([rest[0], skipping]) < order.index([rest[1]])


def test_on_a_short_budget_a_cheap_kind_is_tried_before_a_compiler_takes_the_time():
    state = search(whole_catalogue("cpu"), only({"aot_inductor": 1.3, "skip_padding": 0.6}), budget_s=80)
    assert chosen(state) == {"skip_padding"}


def test_on_an_npu_the_default_budget_reaches_every_graph_back_end():
    state = search(whole_catalogue("npu"), only({"half_weights (bf16)": 0.6}))
    tried = " ".join(label for trial in state.trials for label in trial.labels)
    assert all(name in tried for name in ("graph_replay", "npugraph_ex", "torchair"))


def test_fewer_steps_are_no_candidate_where_only_the_module_is_scored():
    scores = "accuracy.evaluate={function: 'scores.py:of', max_drop: 0.01}"
    config = load_config(
        "ddpm-cifar10", [scores, "accuracy.min_psnr_db=null"], flow="tune", check_files=False
    )
    choices, _ = choices_of(config, "cpu")
    assert choices and not any(choice.params for choice in choices)


ON_A_CARD = replace(SIZES, step_s=0.25, on_accelerator=True)


def test_on_an_accelerator_a_decoding_step_is_only_captured_and_so_is_tried_first():
    state = SearchState([HALF, KERNEL, LAYOUT, COMPILE, DECODER], ON_A_CARD, budget_s=60)
    assert next_candidates(state) == [frozenset({DECODER})]


def test_on_an_accelerator_16_bits_that_lose_by_their_launches_are_tried_in_a_graph():
    replay = Choice("replay", [{"name": "graph_replay"}])
    times = {("half",): 1.3, ("replay",): 0.4, ("half", "replay"): 0.3}
    state = search([HALF, replay], lambda labels: times[tuple(sorted(labels))], sizes=ON_A_CARD)
    assert chosen(state) == {"half", "replay"}
