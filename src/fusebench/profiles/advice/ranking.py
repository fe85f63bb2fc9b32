"""Running the advice rules, and ranking what they find by what it may gain."""

from msgspec.structs import replace

from fusebench.config.analyze import AdviceThresholds
from fusebench.profiles.advice import communication, fusion, host_rules, kernel_rules, matmul_rules, settings
from fusebench.profiles.advice.evidence import Evidence, Rule
from fusebench.profiles.results import Advice, DeviceProfile
from fusebench.profiles.summary import kernels_of
from fusebench.profiles.tables import Profile, op_keys
from fusebench.profiles.totals import totals

# A rule can gain only the time that those before it left, so a cause comes before its symptoms.
RULES: tuple[Rule, ...] = (
    host_rules.data_loading,
    host_rules.stalls,
    host_rules.copies,
    host_rules.synchronisation,
    host_rules.unrecorded_work,
    host_rules.dispatch,
    communication.exposed_communication,
    kernel_rules.ai_cpu,
    kernel_rules.scalar_bound,
    matmul_rules.matmul_bound,
    kernel_rules.optimizer,
    kernel_rules.batch_norm,
    fusion.known_sequences,
    fusion.written_out_softmax,
    kernel_rules.conversions,
    fusion.repeated_sequences,
    matmul_rules.alignment,
    matmul_rules.attention_shape,
    kernel_rules.block_count,
    kernel_rules.unbound,
    kernel_rules.low_frequency,
    settings.graph_replay,
    settings.dynamic_shapes,
    settings.memory_growth,
    settings.environment,
)
# These only speed up kernels that stay, which is worth nothing off the critical path.
_TUNING = ("unbound", "block_count", "alignment", "attention_shape")


def add_advice(profile: Profile, device: DeviceProfile, limits: AdviceThresholds) -> None:
    facts = Evidence(profile, device, limits)
    kernels, whole_us = kernels_of(profile), facts.whole_us
    slow = kernels[kernels.duration_us >= limits.slow_op_us * kernels["count"]]
    device.over_threshold = totals(slow, op_keys(slow), slow.shapes)
    device.fusions = []
    # Half of the share that is asked of the kernel time is asked of the step.
    least_us = whole_us * limits.min_share_pct / 200
    found = [
        replace(advice, max_gain_pct=100 * advice.max_gain_us / whole_us)
        if advice.max_gain_us is not None and whole_us
        else advice
        for rule in RULES
        for advice in rule(facts)
        if _is_significant(advice, least_us)
    ]
    device.fusions.sort(key=lambda row: (-row.gain_us, -row.total_us))
    device.advice = sorted(found, key=_rank)


def _is_significant(advice: Advice, least_us: float) -> bool:
    if advice.at_stake_us is None or advice.rule == "ai_cpu":
        return True
    if advice.rule in _TUNING and advice.max_gain_us is not None:
        return advice.max_gain_us >= least_us
    return advice.at_stake_us >= least_us


def _rank(advice: Advice) -> tuple[float, float]:
    """Return the key that sorts advice by its gain.

    Advice without a figure, such as a lower precision, is ranked as if it halved the time at stake.
    """
    at_stake = advice.at_stake_us or 0
    return -(at_stake / 2 if advice.max_gain_us is None else advice.max_gain_us), -at_stake
