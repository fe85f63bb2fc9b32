import json
import re
from pathlib import Path

import fusebench

DOCS = Path(__file__).parents[2] / "docs" / "commands.md"
QUICK = {"measure.max_processes": 200, "measure.budget_s": 60, "device": "cpu", "profile.enabled": False}

# It takes the tutorial's flags and writes the tutorial's file. Its latency comes from the checkout.
TUTORIAL_SCRIPT = """
import argparse, json, pathlib, random
from norms import LATENCY_S

parser = argparse.ArgumentParser()
flags = "config model_path txt_file cfg_scale motion_score flow_shift sample_nums model.fp32_attention"
for flag in flags.split():
    parser.add_argument("--" + flag, required=True)
parser.add_argument("--skip_save", choices=["True"])
parser.add_argument("--work_dir", type=pathlib.Path)
parser.add_argument("--metrics_tag")
args = parser.parse_args()
(args.work_dir / "metrics").mkdir()
summary = {"mean_single_step_latency_s": LATENCY_S * random.uniform(0.999, 1.001), "sample_steps": 20}
(args.work_dir / "metrics" / f"{args.metrics_tag}_summary.json").write_text(json.dumps(summary, indent=2))
"""


def test_a_real_program_is_benchmarked_and_its_output_checked(prefect_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("numbers").write_text("\n".join(str(n * 7919 % 10007) for n in range(500)))
    reporting = 'sort "$@" numbers > "$0/sorted"; echo "took ${TOOK:-10}.$$ ms" | sed "s/\\./.00/"'
    workload = {
        "kind": "command",
        "command": ["sh", "-c", reporting, "{output}", "-n"],
        "metric": {"pattern": r"took (\S+)", "unit": "ms"},
        "output": "{output}/sorted",
    }
    variants = [
        {"name": "same", "args": ["--stable"], "env": {"TOOK": "8"}},
        {"name": "reversed", "args": ["--reverse"], "env": {"TOOK": "8"}},
        {"name": "broken", "args": ["--no-such-flag"]},
    ]
    result = fusebench.run({"name": "sort", "workload": workload, "variants": variants}, overrides=QUICK)
    same, reversed_, broken = result["comparisons"]
    assert (same["verdict"], same["accuracy"], round(same["improvement_pct"])) == ("faster", "passed", 20)
    assert reversed_["verdict"] == "wrong"
    assert broken["verdict"] == "failed"


def test_the_manual_s_config_for_the_tutorial_s_script_compares_a_patched_checkout(prefect_server, tmp_path):
    scripts = tmp_path / "Sana" / "inference_video_scripts"
    scripts.mkdir(parents=True)
    (scripts / "inference_sana_video.py").write_text(TUTORIAL_SCRIPT)
    (tmp_path / "Sana" / "norms.py").write_text("LATENCY_S = 7.5\n")
    diff = "--- a/norms.py\n+++ b/norms.py\n@@ -1 +1 @@\n-LATENCY_S = 7.5\n+LATENCY_S = 6.75\n"
    (tmp_path / "rms_norm.diff").write_text(diff)
    config = re.search(r"```yaml\n(name: tutorial-script.*?)```", DOCS.read_text(), re.DOTALL)[1]
    (tmp_path / "job.yaml").write_text(config.replace("    python ", "    {python} "))
    result = fusebench.run(tmp_path / "job.yaml", overrides=QUICK)
    (comparison,) = result["comparisons"]
    assert (comparison["verdict"], round(comparison["improvement_pct"])) == ("faster", 10)
    assert json.loads((Path(result["run_dir"]) / "result.json").read_text())["status"] == "finished"
