"""Advice on collectives."""

from collections.abc import Iterator

from fusebench.profiles import names
from fusebench.profiles.advice.evidence import Evidence
from fusebench.profiles.results import Advice
from fusebench.render.units import plural

_FIND_THE_LATE = "speed up the rank that comes late, which a report on all ranks names"
_OVERLAP = "overlap it with computing, or send fewer and larger messages"


def exposed_communication(facts: Evidence) -> Iterator[Advice]:
    time, path, kinds = facts.device.all_steps, facts.device.critical_path, facts.device.collectives
    spent = time.exposed_us if time else sum(row.total_us for row in kinds or ())
    if not spent or not facts.whole_us:
        return
    if 100 * (share := spent / facts.whole_us) < facts.limits.exposed_communication_pct:
        return
    if time:
        title, gain = (
            "Communication is not hidden",
            min(spent, path.parts_us["collective"]) if path else spent,
        )
        evidence = f"{spent:,.0f} us, {share:.1%} of the step, has no computing beside it."
        evidence += " Most of it is off the critical path." * (gain < spent / 2)
    else:
        title, gain = "Communication takes much of the time", None
        evidence = (
            f"It takes {spent:,.0f} us, {share:.1%} of all tasks' time. How much is hidden is not recorded."
        )
    if kinds and sum(row.total_us for row in kinds) >= spent / 2:
        calls_text = plural(kinds[0].count, "call")
        evidence += f" The largest is {names.shortened(kinds[0].name, 50)}, with {calls_text}."
    calls = [row for row in facts.device.traffic if not row.link and row.transit_us and row.total_us]
    transit, total = sum(row.transit_us or 0 for row in calls), sum(row.total_us or 0 for row in calls)
    change = f"If it is waiting, {_FIND_THE_LATE}. Otherwise {_OVERLAP}."
    if total >= spent / 2:
        evidence += f" Collectives move data for {transit:,.0f} of their {total:,.0f} us."
        waits = transit < total / 2
        change = (
            f"They mostly wait, so {_FIND_THE_LATE}." if waits else f"It is mostly transit, so {_OVERLAP}."
        )
    if kinds and any(word in kinds[0].name.lower() for word in ("dispatch", "combine")):
        change += " Between experts, a rank also comes late when it is sent more tokens than the others."
    yield Advice("communication", title, evidence, change, spent, gain)
