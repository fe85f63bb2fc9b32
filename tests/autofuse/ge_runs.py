"""Runs engine ge on the stand-ins, stage by stage, without a Prefect server."""

from dataclasses import dataclass
from pathlib import Path

import openpyxl

from fusebench import runs
from fusebench.autofuse.export import workbook_path
from fusebench.autofuse.ge_plan import given_material, plan_replay, survey
from fusebench.config.loading import config_from_data
from fusebench.reports.autofuse import write_reports
from fusebench.tasks import autofuse as tasks
from tests.autofuse.ge_standins import GRAPH


def files_of(machine):
    planted = machine / "on"
    return {
        "whole_graph": planted / "graphs" / GRAPH,
        "subgraph_dir": planted / "subgraphs",
        "dump_path": planted / "dump",
    }


def config_for(machine, overrides=(), **keys):
    data = {"flow": "autofuse", "name": "test", **files_of(machine), **keys}
    return config_from_data(data, [override for override in overrides if not override.startswith("capture.")])


def planned(machine, **keys):
    """The calls by operator, and the reasons of those set aside."""
    config = config_for(machine, **keys)
    calls, skipped = plan_replay(survey(given_material(config), config.operators), machine / "inputs")
    reasons = {finding.operator.name: finding.reason for finding in skipped}
    return {call.operator.name: call for call in calls}, reasons


def prepared(config, out):
    return tasks.prepare.fn(config, runs.start_run("autofuse", config.name, config, out))


def replayed(machine, overrides, **keys):
    config = config_for(machine, overrides, **keys)
    context = prepared(config, machine / "runs")
    found = tasks.dump_to_npy.fn(context, tasks.graph_to_json.fn(context, given_material(config)))
    tasks.replay.fn(context, tasks.find_library.fn(context), found)
    write_reports(context.run_dir)
    return Run(context.run_dir, machine)


def use(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@dataclass
class Run:
    folder: Path
    machine: Path | None = None

    @property
    def result(self):
        return runs.read_result(self.folder)

    @property
    def book(self):
        return openpyxl.load_workbook(workbook_path(self.folder))

    def row(self, name):
        return next(row for row in self.result["operators"] if row["name"] == name)

    def sheet(self, title="Sheet1"):
        """Its rows by their first cell."""
        rows = self.book[title].iter_rows(min_row=4 if title == "Sheet1" else 2, values_only=True)
        return {row[0]: list(row[1:]) for row in rows}
