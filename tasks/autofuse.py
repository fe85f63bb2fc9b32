"""The stages of an autofuse run."""

from collections.abc import Sequence
from pathlib import Path

from fusebench import runs
from fusebench.autofuse import export, ge_capture, ge_convert, ge_library, ge_replay, xla_capture, xla_replay
from fusebench.autofuse.context import RunContext, prepare_context
from fusebench.autofuse.ge_plan import Material, given_material
from fusebench.autofuse.operators import ENABLED, Finding
from fusebench.autofuse.results import store_findings
from fusebench.autofuse.xla_capture import Group
from fusebench.result import AutofuseResult
from fusebench.service.faults import stage

prepare = stage(name="prepare")(prepare_context)
find_library = stage()(ge_library.find_library)
graph_to_json = stage(name="graph_to_json")(ge_convert.graphs_as_json)
dump_to_npy = stage(name="dump_to_npy")(ge_convert.dumps_as_npy)
replay = stage()(ge_replay.replay)
check_accuracy = stage()(ge_capture.check_accuracy)
capture_groups = stage()(xla_capture.capture_groups)


@stage()
def capture(context: RunContext) -> Material:
    return ge_capture.capture(context, ENABLED) if context.config.captures else given_material(context.config)


@stage()
def time_whole_model(context: RunContext, findings: Sequence[Finding]) -> list[Finding]:
    return store_findings(context.run_dir, [*findings, ge_capture.time_whole_model(context)])


@stage()
def replay_groups(context: RunContext, groups: Sequence[Group], dropped: Sequence[Finding]) -> list[Finding]:
    return store_findings(context.run_dir, [*dropped, *xla_replay.time_groups(context, groups)])


@stage()
def export_results(run_dir: Path, folder: Path) -> None:
    with runs.edit_result(run_dir, AutofuseResult) as result:
        result.exported_workbook = str(export.export_run(run_dir, folder))
