"""`fusebench tune -- COMMAND` on real programs: is a recipe confirmed, and does the program gain as reported?

Each program takes about twice the budget and two minutes. It resumes. The speech needs espeak-ng.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from scipy.io import wavfile
from scipy.signal import resample_poly
from trials import RESULTS, remembered

HERE = Path(__file__).resolve().parent
FOLDER = RESULTS / "programs"
FIRST_LINE_S = 5
BLIND = ("review_sentiment", "tag_crops", "ticket_search")
"""These were written by a model without sight of the capture's code."""
SPEECH = (
    "The quick brown fox jumps over the lazy dog.",
    "Please call the office before nine tomorrow morning.",
)


def commands(cases: Path) -> dict[str, list[str]]:
    return {
        "embeddings": [str(cases / "embeddings" / "embed.py"), "sentences.txt", "out.npy"],
        "whisper": [str(cases / "whisper" / "transcribe.py"), "a0.wav", "a1.wav"],
        "ddpm": [str(HERE / "programs" / "ddpm.py"), "."],
        "search": [str(HERE / "programs" / "search.py"), "sentences.txt"],
        **{name: [str(HERE / "programs" / f"{name}.py")] for name in BLIND},
    }


def write_inputs() -> None:
    """The sentences are the manual's."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    text = " ".join(page.read_text() for page in sorted((HERE.parent / "docs").glob("*.md")))
    sentences = [" ".join(found.split()) for found in re.findall(r"[A-Z][a-z][\w\s,;']{20,300}\.", text)]
    (FOLDER / "sentences.txt").write_text("\n".join(random.Random(0).sample(sentences, 800)))
    for number, words in enumerate(SPEECH):
        file = FOLDER / f"a{number}.wav"
        subprocess.run(["espeak-ng", "-s", "140", "-w", file, words], check=True)
        rate, sound = wavfile.read(file)
        wavfile.write(file, 16000, resample_poly(sound, 16000, rate).clip(-32768, 32767).astype("int16"))


def tuned(command: list[str], settings: list[str]) -> dict[str, Any]:
    for _ in range(2):  # The first run downloads the weights.
        start_s = time.monotonic()
        subprocess.run([sys.executable, *command], cwd=FOLDER, check=True, capture_output=True)
    plain_s, start_s, first_line_s = time.monotonic() - start_s, time.monotonic(), None
    options = [word for setting in settings for word in ("--set", setting)]
    tune = [sys.executable, "-m", "fusebench", "tune", "--json", "--out", "runs", *options]
    result = FOLDER / f"{Path(command[0]).stem}.json"
    with result.open("w") as printed:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*tune, "--", sys.executable, *command], cwd=FOLDER, stdout=printed, stderr=pipe
        ) as run:
            for line in map(bytes.decode, run.stderr or ()):
                if first_line_s is None and "Found " in line:
                    first_line_s = time.monotonic() - start_s
                print(line, end="", file=sys.stderr)
    program = json.loads(result.read_text())["program"]
    return {"plain_s": plain_s, "first_line_s": first_line_s, "wall_s": time.monotonic() - start_s, **program}


def interval(gain: dict[str, float]) -> str:
    return f"{gain['improvement_pct']:+.1f}% ({gain['ci_low_pct']:+.1f} to {gain['ci_high_pct']:+.1f})"


def meets_targets(name: str, found: dict[str, Any]) -> bool:
    later_s = found["first_line_s"] - found["plain_s"]
    print(f"{name}: {found['wall_s']:.0f} s in all. First line: {later_s:+.1f} s from the program's time.")
    met = later_s <= FIRST_LINE_S
    for model in (model for model in found["models"] if not model["not_tuned"]):
        best, gain = model["best"], model["gain"]
        if not (best and gain):
            print(f"  {model['name']}: no recipe, or no gain in the program. {found['fault'] or ''}")
            met = False
            continue
        print(
            f"  {model['name']}: {best['name']}. Confirmed {interval(best)}; in the program {interval(gain)}."
        )
        met &= best["ci_low_pct"] <= gain["ci_high_pct"] and gain["ci_low_pct"] <= best["ci_high_pct"]
    if found["gain"]:
        print(f"  The whole program: {interval(found['gain'])}.")
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=HERE.parents[1] / "shared" / "cases" / "use")
    parser.add_argument("--only", nargs="+", choices=list(commands(HERE)), default=list(commands(HERE)))
    parser.add_argument("--budget", type=float, default=150, help="tune.budget_s")
    parser.add_argument("--set", action="append", default=[], help="a further setting, as for tune")
    asked = parser.parse_args()
    if not (FOLDER / "a1.wav").exists():
        write_inputs()
    settings, met = [f"tune.budget_s={asked.budget}", *asked.set], []
    for name in asked.only:
        make = partial(tuned, commands(asked.cases.resolve())[name], settings)
        met.append(meets_targets(name, remembered(re.sub(r"\W+", "-", f"program {name} {settings}"), make)))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
