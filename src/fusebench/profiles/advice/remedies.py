"""The optimisations of the catalogue that advice points to."""

from collections.abc import Sequence

from fusebench.worker.optimizations.traits import catalogue

# For each finding, in the order in which to try them.
REMEDIES: dict[str, tuple[str, ...]] = {
    "Decomposed RMSNorm": ("fused_rms_norm",),
    "Decomposed attention": ("fused_attention",),
    "compile": ("torch_compile",),
    "precision": ("autocast", "half_weights"),
    "cast": ("half_weights",),
    "format": ("channels_last",),
}
FOR_INFERENCE = ("half_weights",)


def remedy(device: str, findings: Sequence[str], trains: bool = False) -> str:
    """Name the optimisations that suit this kind of device and step in a sentence, if there are any."""
    names = dict.fromkeys(
        f"`{name}`"
        for finding in findings
        for name in REMEDIES.get(finding, ())
        if device in catalogue()[name].get("devices", [device]) and not (trains and name in FOR_INFERENCE)
    )
    return f" In a variant, try {' or '.join(names)}." if names else ""
