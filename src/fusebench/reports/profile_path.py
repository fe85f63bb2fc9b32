"""The tables of a device's critical path."""

from fusebench.profiles.results import CriticalPath
from fusebench.render.document import Column, Table, table_of
from fusebench.reports.profile_tables import US

_PARTS = {
    "kernel": "Kernels",
    "collective": "Collectives",
    "copy": "Copies",
    "host": "The host's work",
    "launch": "Launches on their way",
    "gap": "Gaps between tasks",
}


def path_tables(path: CriticalPath | None) -> dict[str, Table]:
    path = path or CriticalPath(0, {}, [], None, [], 0)
    figures = [Column("Time (us)", US, bar=True), Column("Share", ".1%")]
    links = {
        "kind": Column("Kind"),
        "name": Column("Name"),
        "start_us": Column("Start (us)", US),
        "duration_us": Column("Duration (us)", US, bar=True),
    }
    which = (
        "The whole capture" if path.step is None else f"Step {path.step}, whose path has the median length"
    )
    cut = f" Cut to the {len(path.chain):,} longest of {path.chain_links:,} links."
    return {
        "path": Table(
            "Critical path",
            [Column("Part"), *figures],
            [(_PARTS[kind], us, us / path.length_us) for kind, us in path.parts_us.items() if us],
            "The chain of work that bounds the steps. No change can gain more than its time on it.",
        ),
        "on_path": Table(
            "Longest on the path",
            [Column("Kind"), Column("Name", operator=True), *figures],
            [
                (share.kind, share.name, share.total_us, share.total_us / path.length_us)
                for share in path.largest
            ],
        ),
        "chain": table_of(
            "One step's path", path.chain, links, f"{which}." + cut * (path.chain_links > len(path.chain))
        ),
    }
