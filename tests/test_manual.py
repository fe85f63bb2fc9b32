import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_current_and_explains_every_entry(name):
    page = reference.PAGES[name]()
    assert page == (reference.DOCS / name).read_text(encoding="utf-8"), "run `make docs`"
    assert re.findall(r"(?m)^\| `.*\| +\|$", page) == []


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (reference.DOCS / "tutorial.md").read_text(), re.DOTALL)


# A smaller search than the tutorial's.
QUICK = [
    "profile.enabled=false",
    "accuracy.calls=2",
    "measure.budget_s=6",
    "measure.min_effect_pct=10",
    "measure.max_processes=8",
]
QUICK += ["tune={only: [fused_rms_norm], budget_s: 300}"]


@pytest.mark.slow
def test_the_tutorial_leads_from_a_script_to_a_nightly_run(tmp_path, home, cli, prefect_server):
    lines = [line for block in blocks("sh") for line in block.splitlines() if line.startswith("fusebench")]
    commands = {words[1]: words[1:] for words in (shlex.split(line, comments=True) for line in lines)}
    assert list(commands) == ["tune", "report", "init", "run", "serve", "history"]

    def run(name, *more):
        words = [sys.executable if word == "python" else word for word in commands[name]]
        at = words.index("--") if "--" in words else len(words)
        words[at:at] = more
        done = cli(*words, cwd=tmp_path, server=prefect_server, env={"BROWSER": "true"})
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    folder, quick = tmp_path / "mine", [word for one in QUICK for word in ("--set", one)]
    script, lines_to_add = blocks("python")
    # A wait in the norm, which the fused one lacks, makes the gain plain on a busy machine too.
    waiting = script.replace("        return x *", "        time.sleep(0.004)\n        return x *")
    script = "import time\n" + waiting.replace("30000", "300")
    (tmp_path / "infer.py").write_text(script.replace("range(50)", "range(2)"))
    Path(json.loads(run("tune", *quick, "--json"))["recipe"]).rename(tmp_path / "recipe")
    assert "recipe.apply(model)" in run("report")
    edited = script.replace("with torch.no_grad", f"{lines_to_add}\nwith torch.no_grad")
    subprocess.run([sys.executable, "-c", edited], cwd=tmp_path, check=True)
    run("init")
    config = folder / "fusebench.yaml"
    config.write_text(config.read_text().partition("variants:")[0] + blocks("yaml")[0])
    assert "passed" in run("run", *quick)
    (folder / "nightly.yaml").write_text(blocks("yaml")[-1])
    serve = [sys.executable, "-m", "fusebench", *commands["serve"], "--port", "0"]
    with subprocess.Popen(serve, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Prefect UI: http://127.0.0.1:")
        finally:
            server.send_signal(signal.SIGTERM)
    assert Path(run("history").strip()).is_file()
