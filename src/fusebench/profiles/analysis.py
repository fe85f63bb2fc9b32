"""Analysing whatever lies below a path, one rank at a time, so that memory does not grow with the ranks."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fusebench import runs
from fusebench.config.analyze import AdviceThresholds, AnalyzeConfig
from fusebench.errors import InputError
from fusebench.files import safe_name
from fusebench.profiles import rank_support, results
from fusebench.profiles.accounting import account, devices_of
from fusebench.profiles.advice.ranking import add_advice
from fusebench.profiles.exports import export
from fusebench.profiles.json_summary import analysis_summary
from fusebench.profiles.links import bandwidths, links_of
from fusebench.profiles.ranks import Activity, activity_of, long_collectives, slow_rank
from fusebench.profiles.readers.discovery import Capture, find_captures
from fusebench.profiles.readers.reading import NothingReadError, read_capture, select_steps
from fusebench.profiles.results import Analysis, DeviceProfile
from fusebench.profiles.summary import summarize
from fusebench.profiles.tables import UNKNOWN, Profile, Spans, Table, Transfers
from fusebench.result import AnalyzeResult

logger = logging.getLogger(__name__)
CALLS = "calls"


def analyze(
    path: Path,
    *,
    capture: str | None = None,
    steps: Sequence[int] = (),
    ranks: Sequence[int] = (),
    thresholds: AdviceThresholds | None = None,
    out: Path | None = None,
) -> Analysis:
    """Work out figures and advice. With `out`, every call is exported to a folder below it."""
    limits = thresholds or AdviceThresholds()
    activities: dict[str, Activity] = {}

    def finish(profile: Profile, device: DeviceProfile, folder: str) -> None:
        add_advice(profile, device, limits)
        if activity := activity_of(profile, device):
            activities[folder] = activity
        if out:
            export_device(profile, device, out, f"{CALLS}/{folder}")

    analysis = summarize_captures(path, find_captures(path, capture), steps, finish, ranks)
    analysis.slow_rank = slow_rank(analysis.devices, limits.slow_rank_pct / 100)
    analysis.long_collectives = long_collectives(list(activities.values()), analysis.job_ranks)
    analysis.threshold_us = limits.slow_op_us
    return analysis


def analyze_into(path: Path, run_dir: Path, **options: Any) -> Analysis:
    """Analyse a profile, and store the result in an existing run folder."""
    analysis = analyze(path, out=run_dir, **options)
    results.save(analysis, run_dir / results.ANALYSIS)
    runs.merge_result(run_dir, AnalyzeResult, analysis_summary(analysis))
    return analysis


def analyze_configured(config: AnalyzeConfig, run_dir: Path) -> None:
    options = {name: getattr(config, name) for name in ("capture", "steps", "ranks", "thresholds")}
    analyze_into(Path(config.profile), run_dir, **options)


def export_device(profile: Profile, device: DeviceProfile, run_dir: Path, folder: str) -> None:
    export(profile, run_dir / folder)
    device.folder = folder if (run_dir / folder).is_dir() else None


def _choose_ranks(captures: Sequence[Capture], ranks: Sequence[int], path: Path) -> list[Capture]:
    """Select captures by rank. msprof's have no rank, and are chosen by device."""
    numbers = [capture.device_id if capture.rank is None else capture.rank for capture in captures]
    if absent := [rank for rank in ranks if rank not in numbers]:
        present = ", ".join(str(number) for number in numbers if number is not None)
        has = f"It has {present}." if present else "It names none."
        raise InputError(captures[0].refusal(f"{path}: has no rank {absent[0]}. {has}"))
    return [
        capture for capture, number in zip(captures, numbers, strict=True) if not ranks or number in ranks
    ]


def summarize_captures(
    path: Path,
    captures: Sequence[Capture],
    steps: Sequence[int] | None,
    finish: Callable[[Profile, DeviceProfile, str], None],
    ranks: Sequence[int] = (),
) -> Analysis:
    """Summarize each device, and withhold what the ranks together show to be unsupported.

    `steps` of None means all that are marked, without what ran between them. `finish` sees each device's
    tables before they are dropped, and gets a folder name for them. It may see a folder a second time.
    """
    captures = _choose_ranks(captures, ranks, path)
    analysis = _read_ranks(path, captures, steps, finish, bool(ranks))
    rank_support.measure_head_starts(analysis.devices)
    if early := rank_support.early_ranks(analysis.devices):
        cause = f"The ranks began up to {max(device.head_start_us for device in early):,.0f} us apart"
        first = early[0].step_times[0].step
        if first is not None and all(len(device.step_times) != 1 for device in analysis.devices):
            # Ranks are read one at a time, so this is known only now.
            analysis = _read_ranks(path, captures, steps, finish, bool(ranks), left_out={first})
            analysis.notes.append(f"{cause}, so step {first} is left out of all figures for a step.")
        else:
            for device in early:
                rank_support.withhold_head_start(device)
            analysis.notes.append(
                f"{cause}. Those that waited for the others have no step time or bottleneck, and no rank can "
                "be called slow. Capture several steps."
            )
    rank_support.withhold_unlike_bottlenecks(analysis.devices)
    return analysis


def _read_ranks(
    path: Path,
    captures: Sequence[Capture],
    steps: Sequence[int] | None,
    finish: Callable[[Profile, DeviceProfile, str], None],
    ranks_chosen: bool,
    left_out: Collection[int] = (),
) -> Analysis:
    analysis = Analysis(source=_text(path), devices=[], gaps=[], notes=[])
    links: list[Table] = []
    groups: dict[str, list[int]] = {}
    world_size = None
    for capture in captures:
        logger.info("Reading %s", capture.path)
        try:
            whole = read_capture(capture)
        except NothingReadError as error:
            if len(captures) == 1:
                raise
            analysis.gaps.append(_text(error))
            continue
        whole.left_out_steps.update(left_out)
        world_size = world_size or whole.world_size
        account(whole)
        if wanted := steps or (whole.steps.step.tolist() if steps is None else ()):
            select_steps(whole, wanted, capture.path)
        if len(whole.links):
            links.append(links_of(whole))
            groups |= whole.groups
        for profile in _by_device(whole):
            device = summarize(profile, _text(capture.path))
            folder = safe_name(device.label.replace(",", "").lower())
            if any(other.label == device.label for other in analysis.devices):
                folder += f"_{len(analysis.devices)}"
            finish(profile, device, folder)
            analysis.devices.append(device)
        prefix = f"{device.label}: " if len(captures) > 1 else ""
        analysis.gaps += [prefix + _text(gap) for gap in dict.fromkeys(whole.gaps)]
        analysis.notes += [prefix + _text(note) for note in dict.fromkeys(whole.notes)]
        del whole, profile
    if not analysis.devices:
        raise NothingReadError("\n".join(analysis.gaps))
    analysis.links = bandwidths(links, groups)
    members = {member for table in links for member in (*table.source, *table.target)}
    group_size = len(members)
    analysis.job_ranks = max(world_size or 0, group_size) or None
    if len(captures) > 1 and not ranks_chosen:
        present = {capture.rank for capture in captures if capture.rank is not None}
        rank_support.note_absent_ranks(analysis, present, world_size, group_size)
    return analysis


def _text(value: object) -> str:
    """Escape the bytes of a path that are not UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()


def _by_device(profile: Profile) -> Iterator[Profile]:
    """Split a profile by device.

    Host calls go with the first device alone, so that no sum counts them twice.
    """
    devices = devices_of(profile)
    if len(devices) < 2:
        yield profile
        return
    for device in devices:
        shared = (device, UNKNOWN) if device == devices[0] else (device,)
        tables = {
            name: (table := getattr(profile, name))[table.device.isin(shared)].reset_index(drop=True)
            for name in ("tasks", "memory", "allocations", "clock", "path")
        }
        if device != devices[0]:
            tables |= {
                "transfers": Transfers(),
                **{name: Spans() for name in ("operators", "modules", "api", "pauses")},
            }
        trace = profile.step_trace[profile.step_trace.device == device]
        yield replace(profile, device_id=device, step_trace=trace, **tables)
