"""`metrics/<tag>_summary.json`, as the Sana-Video tutorial's notebooks read them.

One batch is one fresh process. Each variant has baseline figures of its own, taken in turns with it.
"""

from collections.abc import Sequence
from pathlib import Path

from fusebench.config.benchmark import BenchmarkConfig
from fusebench.files import safe_name, write_json
from fusebench.result import Comparison


def write(
    config: BenchmarkConfig,
    comparison: Comparison,
    rounds_s: Sequence[tuple[float, float]],
    steps: int,
    run_dir: Path,
) -> None:
    # A search's trials are no variants of the config.
    if not config.variants:
        return
    assert comparison.baseline_latency_s is not None and comparison.variant_latency_s is not None
    baseline = _summary(comparison.baseline_latency_s, [step_s for step_s, _ in rounds_s], steps, run_dir)
    variant = _summary(comparison.variant_latency_s, [step_s for _, step_s in rounds_s], steps, run_dir) | {
        "performance_improvement_pct": comparison.improvement_pct,
        "variant": comparison.variant,
        "verdict": comparison.verdict,
    }
    leading = next((own for own in config.variants if not own.is_control), config.variants[0])
    prefix = "" if comparison.variant == leading.name else f"{safe_name(comparison.variant)}_"
    for side, summary in (("baseline", baseline), ("optimized", variant)):
        tag = f"{prefix}{side}_benchmark"
        write_json(run_dir / "metrics" / f"{tag}_summary.json", summary | {"metrics_tag": tag})


def _summary(latency_s: float, batches_s: Sequence[float], steps: int, run_dir: Path) -> dict[str, object]:
    batches = [
        {
            "global_indices": [at],
            "sampling_time_s": s * steps,
            "sample_steps": steps,
            "single_step_latency_s": s,
        }
        for at, s in enumerate(batches_s)
    ]
    return {
        "num_batches": len(batches),
        "sample_steps": steps,
        "mean_sampling_time_s": latency_s * steps,
        "mean_single_step_latency_s": latency_s,
        "batch_metrics": batches,
        "work_dir": str(run_dir),
        "save_root": str(run_dir / "media"),
        "profiler_enabled": False,
        "profiler_dir": None,
        "profiler_summary_path": None,
    }
