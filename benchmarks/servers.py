"""Servers under load: our figures against a mock's truth and AIPerf's, verdicts on real servers, and `tune`.

`mock` takes a minute and needs nothing. `preset` needs fusebench[serving]. The other parts need llama.cpp's
server and a GGUF model, `damaged` also the gguf library, and `peer` an AIPerf that is installed apart.
It resumes.
"""

import argparse
import itertools
import json
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import httpx
from trials import RESULTS, remembered

import fusebench
from fusebench import processes
from fusebench.kinds.server.figures import figures_of, percentile
from fusebench.kinds.server.load import Load, Turn
from fusebench.kinds.server.prompts import prompt_at, read_prompts

ROOT = Path(__file__).absolute().parents[1]
MOCK = [sys.executable, "-S", str(ROOT / "tests/kinds/server/mock_server.py"), "--port", "{port}"]
PROMPTS = str(ROOT / "configs/server_prompts.txt")
SPACE = {"--parallel": ["1", "2", "4", "8"], "--ubatch-size": ["4", "16", "512"]}
Options = argparse.Namespace


@contextmanager
def started(command: list[str]) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words, url = [word.replace("{port}", str(port)) for word in command], f"http://127.0.0.1:{port}"
    with processes.spawn(words, log=RESULTS / "server.log") as server:
        while server.poll() is None:
            try:
                httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                break
            except httpx.HTTPError:
                time.sleep(0.1)
        yield url


def texts(count: int, salt: str) -> list[Any]:
    prompts = read_prompts(PROMPTS, chat=False)
    return [prompt_at(prompts, at, salt) for at in range(count)]


def one_turn(url: str, users: int, count: int, tokens: int, salt: str = "ours") -> Turn:
    fields: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    bodies = [(at, fields | {"prompt": text}) for at, text in enumerate(texts(count, salt))]
    return Load(f"{url}/v1/completions", {}, tokens, users, None, timeout_s=60).run(bodies)


def within(name: str, ours: float, truth: float, share: float = 0.05) -> bool:
    print(f"  {name}: {ours:.4g} against {truth:.4g}, {100 * (ours / truth - 1):+.1f}% (target: within 5%)")
    return abs(ours / truth - 1) <= share


def mock(options: Options) -> bool:
    def measured(flags: str, *load: int) -> dict[str, Any]:
        with started([*MOCK, *flags.split()]) as url:
            one_turn(url, 1, 1, 1, "warm")
            turn = one_turn(url, *load)
        return figures_of([turn], None) | {"lag_p99_s": percentile(turn.lags_s, 99)}

    met = []
    for chunk in (1, 4):
        flags = f"--prefill-ms 100 --token-ms 10 --per-chunk {chunk} --stall-every 50"
        found = remembered(f"servers-mock-{chunk}", partial(measured, flags, 8, 104, 33))
        print(f"{chunk} token(s) a chunk, and two stalls of 1 s: p99 of TTFT {found['ttft_p99_s']:.2f} s")
        met += [within("TTFT", found["ttft_p50_s"], 0.1), within("TPOT", found["tpot_p50_s"], 0.01)]
        met.append(found["ttft_p99_s"] > 1)
    for token_ms in (50, 20):
        flags = f"--prefill-ms 100 --token-ms {token_ms}"
        found = remembered(f"servers-streams-{token_ms}", partial(measured, flags, 256, 512, 64))
        lag_ms = 1e3 * found["lag_p99_s"]
        print(f"256 streams at {token_ms} ms a token: p99 of the lag {lag_ms:.1f} ms (target: under 5)")
        met.append(lag_ms < 5)
    return all(met)


def llama(options: Options, slots: int = 1) -> list[str]:
    flags = f"--threads 1 --parallel {slots} --ctx-size 4096 --offline --host 127.0.0.1 --port {{port}}"
    return [options.llama_server, "--model", options.gguf, *flags.split()]


def config(command: list[str], users: int = 4, **more: Any) -> dict[str, Any]:
    load = {"prompts": PROMPTS, "new_tokens": 16, "concurrency": users, "requests": 8}
    return {
        "name": "llama",
        "device": "cpu",
        "workload": {"kind": "server", "command": command, **load},
    } | more


def job(name: str, run: Callable[..., Any], what: Any) -> dict[str, Any]:
    def make() -> dict[str, Any]:
        start = time.monotonic()
        return dict(run(what, out=RESULTS / "runs"), wall_s=time.monotonic() - start)

    found: dict[str, Any] = remembered(f"servers-{name}", make)
    return found


def verdicts(name: str, what: Any) -> list[str]:
    result = job(name, fusebench.run, what)
    for found in result["comparisons"]:
        print(f"{name}, {found['variant']}: {found['verdict']}. {found['reason']} {found['accuracy_reason']}")
    print(f"  {result['wall_s']:.0f} s, in {result['run_dir']}")
    return [found["verdict"] for found in result["comparisons"]]


def preset(options: Options) -> bool:
    return verdicts("preset", "transformers-serve") == ["faster"]


def change(options: Options) -> bool:
    variants = [{"name": "four slots", "args": ["--parallel", "4"]}]
    return verdicts("change", config(llama(options), variants=variants)) == ["faster"]


def control(options: Options) -> bool:
    what = config(llama(options, 4), variants=[{"name": "control"}], measure={"budget_s": options.budget})
    found = [verdicts(f"control-{number}", what)[0] for number in range(options.runs)]
    winners = found.count("faster") + found.count("slower")
    print(f"A control had a winner in {winners} of {len(found)} runs (target: at most 1 of 10)")
    return winners <= len(found) / 10 and not {"wrong", "failed"} & set(found)


def damaged(options: Options) -> bool:
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(options.gguf, folder)
        tensors = gguf.GGUFReader(copy, "r+").tensors
        (rows,) = (tensor.data for tensor in tensors if tensor.name == "blk.15.ffn_down.weight")
        rows[:] = rows[::-1].copy()
        rows.flush()
        variants = [
            {"name": "one matrix reversed", "args": ["--model", copy]},
            {"name": "without log-probabilities", "args": ["--model", copy], "body": {"logprobs": None}},
        ]
        return verdicts("damaged", config(llama(options, 4), variants=variants)) == ["wrong"] * 2


def aiperf_figures(options: Options, url: str, count: int, tokens: int, salt: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"text": text, "output_length": tokens}) for text in texts(count, salt))
        Path(folder, "prompts.jsonl").write_text("\n".join(rows))
        flags = (
            f"profile --model mock --tokenizer {options.tokenizer} --url {url} --endpoint-type completions "
            f"--streaming --concurrency 4 --request-count {count} --input-file prompts.jsonl "
            "--custom-dataset-type single_turn --use-server-token-count --extra-inputs ignore_eos:true "
            "--extra-inputs temperature:0 --connection-reuse-strategy never --workers-max 1 "
            "--record-processors 1 --ui-type none --no-gpu-telemetry --no-server-metrics --artifact-dir out"
        )
        processes.run([options.aiperf, *flags.split()], timeout_s=600, cwd=Path(folder)).checked_output(
            "aiperf"
        )
        found = json.loads(Path(folder, "out", "profile_export_aiperf.json").read_bytes())
    # AIPerf's inter-token latency is what others call TPOT.
    names = {"ttft": "time_to_first_token", "tpot": "inter_token_latency", "e2e": "request_latency"}
    latencies = {f"{ours}_p50_s": found[theirs]["p50"] / 1e3 for ours, theirs in names.items()}
    return latencies | {"tokens_per_s": found["output_token_throughput"]["avg"]}


def peer(options: Options) -> bool:
    def both(command: list[str]) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"ours": [], "theirs": []}
        with started(command) as url:
            one_turn(url, 4, 4, 32, "warm")
            for number, tool in enumerate(
                (["ours", "theirs", "theirs", "ours"] * options.runs)[: options.runs]
            ):
                if tool == "ours":
                    found[tool].append(figures_of([one_turn(url, 4, 48, 32, str(number))], None))
                else:
                    found[tool].append(aiperf_figures(options, url, 48, 32, str(number)))
        return found

    servers, met = {"mock": [*MOCK, "--prefill-ms", "100", "--token-ms", "10"]}, []
    if options.gguf:
        # With four slots the users end in the same step, and the client's delay decides who shares a prefill.
        servers |= {"llama-one-slot": llama(options), "llama": llama(options, 4)}
    for name, command in servers.items():
        found = remembered(f"servers-peer-{name}", partial(both, command))
        print(f"Ours against AIPerf's, on {name}")
        for metric in found["theirs"][0]:
            met.append(
                within(metric, *(geometric_mean(run[metric] for run in found[tool]) for tool in found))
            )
    return all(met)


def tune(options: Options) -> bool:
    """The whole space is tried as a user would, with `run` and a variant for each point."""
    first, *points = (
        [word for pair in zip(SPACE, values, strict=True) for word in pair]
        for values in itertools.product(*SPACE.values())
    )
    served = partial(config, [*llama(options), *first], 8, measure={"budget_s": options.budget})
    grids = [
        job(f"grid-{number}", fusebench.run, served(variants=[{"name": " ".join(point), "args": point}]))
        for number, point in enumerate(points)
    ]
    found = [grid["comparisons"][0] for grid in grids]
    speedups = {
        row["variant"]: 100 / (100 - row["improvement_pct"]) for row in found if row["verdict"] == "faster"
    }
    grid_s, top = sum(grid["wall_s"] for grid in grids), max(speedups, key=speedups.__getitem__)
    settings = {"only": [], "space": {"args": SPACE}, "budget_s": round(grid_s / 6)}
    tuned = job("tune", fusebench.run, served(flow="tune", tune=settings))
    if not tuned["best"]:
        print(f"No recipe: {tuned['conclusion']}")
        return False
    flags = dict(itertools.pairwise(tuned["best"]["command"]))
    chosen = " ".join(f"{flag} {flags[flag]}" for flag in SPACE)
    share, took = speedups.get(chosen, 1) / speedups[top], tuned["wall_s"] / grid_s
    print(f"The whole space took {grid_s:.0f} s. Its best is {top}, at {speedups[top]:.2f}x")
    print(f"tune chose {chosen}: {share:.0%} of that (target: 95%), in {took:.0%} of the time (target: 33%)")
    return share >= 0.95 and took <= 1 / 3


def main() -> int:
    parts = {part.__name__: part for part in (mock, preset, change, damaged, control, peer, tune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--gguf", type=lambda path: str(Path(path).absolute()), help="such as SmolLM2-135M")
    parser.add_argument("--aiperf", default="aiperf")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for AIPerf")
    parser.add_argument("--runs", type=int, default=10, help="of the control, and of both tools together")
    parser.add_argument("--budget", type=float, default=60, help="measure.budget_s of a control or a point")
    options = parser.parse_args()
    if not options.gguf and set(options.parts) - {"mock", "preset", "peer"}:
        parser.error("these parts need --gguf")
    RESULTS.mkdir(parents=True, exist_ok=True)
    missed = [name for name in options.parts if not parts[name](options)]
    print(f"Missed a target: {', '.join(missed)}" if missed else "Every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
