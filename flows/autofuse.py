"""Which of a compiler's automatic fusions help, and which hurt?"""

from functools import partial
from pathlib import Path

from prefect import flow

from fusebench.autofuse.context import RunContext, exclusive_device
from fusebench.config.autofuse import AutofuseConfig
from fusebench.tasks import autofuse as tasks
from fusebench.tasks.lifecycle import recorded_run


@flow
def autofuse(config: AutofuseConfig, out: str | None = None) -> str:
    """Replay each fused operator of a TensorFlow model with fusion off and on, and write the workbook."""
    export = partial(tasks.export_results, folder=Path(config.output_path)) if config.output_path else None
    with recorded_run("autofuse", config, out, then=export) as run_dir:
        context = tasks.prepare(config, run_dir)
        with exclusive_device(context):
            if config.engine == "ge":
                _on_ascend(context)
            else:
                tasks.replay_groups(context, *tasks.capture_groups(context))
    return str(run_dir)


def _on_ascend(context: RunContext) -> None:
    config = context.config
    library = tasks.find_library(context)
    material = tasks.capture(context)
    found = tasks.dump_to_npy(context, tasks.graph_to_json(context, material))
    findings = tasks.replay(context, library, found)
    if config.capture and config.capture.accuracy:
        findings = tasks.check_accuracy(context, material, findings)
    if config.whole_model:
        tasks.time_whole_model(context, findings)
