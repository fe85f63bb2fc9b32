"""Stages 2 and 3: a capture's dumps as npy, and its graphs as JSON, kept in the run's folder."""

from dataclasses import replace
from pathlib import Path

from fusebench.autofuse.context import RunContext
from fusebench.autofuse.ge_plan import Inventory, Material, survey
from fusebench.dumps.dump_convert import convert_dumps
from fusebench.dumps.dump_names import mangle
from fusebench.dumps.graph_convert import convert_graph
from fusebench.render.units import plural


def graphs_as_json(context: RunContext, material: Material) -> Material:
    graphs: list[Path] = []
    for number, graph in enumerate(material.graphs):
        if graph.suffix.lower() == ".json":
            graphs.append(graph)
            continue
        # Each process of a script numbers its graphs from 0, so names can repeat.
        graphs.append(context.run_dir / "graphs" / str(number) / f"{graph.stem}.json")
        context.add_facts({"graph_converter": convert_graph(graph, graphs[-1], context.env)})
    return replace(material, graphs=graphs)


def dumps_as_npy(context: RunContext, material: Material) -> Inventory:
    """Convert the dumps of fused operators, for the user to look at. The rest can be many times larger.

    The replay reads the dumps themselves, whose headers tell each tensor's type and layout.
    """
    found = survey(material, context.config.operators)
    if not any(tensor.raw for execution in found.executions.values() for tensor in execution.inputs.values()):
        return found
    wanted = set(map(mangle, found.ops))
    conversion = convert_dumps(found.dump_root, context.run_dir / "npy", wanted=wanted.__contains__)
    if conversion.failures:
        context.add_note(
            f"Could not convert {plural(len(conversion.failures), 'dump')}: {conversion.failures[0].message}"
        )
    return found
