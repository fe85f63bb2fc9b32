"""Against a hub of the test's own, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest

from fusebench.config.kind import kind_of
from fusebench.config.loading import config_from_data
from fusebench.errors import InputError
from fusebench.sources import hub as downloads
from fusebench.sources.assets import fetch_assets
from fusebench.sources.cache import FetchError
from fusebench.sources.hub import fetch_file, fetch_model
from fusebench.suite.prefetch import prefetch
from tests.sources.repositories import commit

COMMIT = "c" * 40
WEIGHTS = bytes(range(256)) * 40
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
NEEDED = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json", *SHARDS]
SPARE = ["README.md", "pytorch_model.bin", "tf_model.h5", "onnx/config.json", "../escaped.json"]
ODD_SHARDS = ["config.json", "model.safetensors.index.json", "model-00000-of-00001.safetensors"]
ODD_SHARDS += ["model.safetensors-00001-of-00001.safetensors"]
REPOSITORIES = {
    "Efficient-Large-Model/SANA-Video_2B_480p": ["checkpoints/SANA_Video_2B_480p.pth", "vae/Wan2.1_VAE.pth"],
    "Efficient-Large-Model/gemma-2-2b-it": NEEDED + SPARE,
    "owner/model": NEEDED + SPARE,
    "owner/odd": [*ODD_SHARDS, "consolidated.safetensors", "original/model.safetensors"],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((path, self.headers["Range"], self.headers["Authorization"]))
        repository = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        if path == "/storage":
            start = int((self.headers["Range"] or "=0-").partition("=")[2][:-1]) if hub.ranges else 0
            self.answer(206 if start else 200, hub.content[start:], most=max(0, hub.cut_at - start))
        elif repository not in REPOSITORIES:
            self.answer(404, b"")
        elif path.startswith("/api/"):
            lfs = {"size": len(WEIGHTS), "sha256": hashlib.sha256(WEIGHTS).hexdigest(), "pointerSize": 1}
            files = [
                {"rfilename": name, "size": len(WEIGHTS), "lfs": lfs} for name in REPOSITORIES[repository]
            ]
            self.answer(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": files}).encode())
        else:
            self.answer(302, b"", Location=f"http://localhost:{hub.server_port}/storage")

    def answer(self, status, body, most=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:most])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.content, server.cut_at, server.ranges = [], WEIGHTS, len(WEIGHTS), True
        # The library has read its settings already; child processes read the environment.
        for constant, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, constant, value)
            # Releases before 1.0 keep copies.
            monkeypatch.setattr(f"huggingface_hub.file_download.{constant}", value, raising=False)
        # They also settle whether they are offline when they open a session.
        getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": tmp_path / "hf",
            "HF_TOKEN": "t",
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(downloads, "RETRY_PAUSE_S", 0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def upstream(**params):
    return fetch_assets("sana-video-upstream", kind_of("sana-video-upstream").complete(params), None)[0]


def test_a_model_comes_in_one_weight_format_and_then_needs_no_network(hub):
    _, folder = fetch_assets("hub", {"revision": "v2"}, "owner/model")
    assert sorted(path.name for path in Path(folder).iterdir()) == sorted(NEEDED)
    assert hub.requests[0][0] == "/api/models/owner/model/revision/v2"
    hub.requests.clear()
    assert fetch_assets("hub", {"revision": "v2"}, "owner/model")[1] == folder
    assert fetch_assets("hub", {}, folder)[1] == folder
    assert not hub.requests


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_is_not_taken_as_whole_and_is_resumed(hub, ranges):
    hub.cut_at, hub.ranges = 4000, ranges
    with pytest.raises(FetchError, match="Run again to resume"):
        fetch_model("owner/model")
    hub.cut_at = len(WEIGHTS)
    hub.requests.clear()
    assert {path.read_bytes() for path in fetch_model("owner/model").iterdir()} == {WEIGHTS}
    assert hub.requests[2][:2] == ("/storage", "bytes=4000-")


def test_shards_are_fetched_whatever_their_index_calls_them(hub):
    assert sorted(path.name for path in fetch_model("owner/odd").iterdir()) == sorted(ODD_SHARDS)


@pytest.mark.slow
def test_a_pipeline_is_whatever_diffusers_finds_by_that_name(hub, tmp_path, monkeypatch):
    cached = tmp_path / "hf" / "models--owner--flat"
    snapshot = cached / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    (snapshot / "model_index.json").write_text('{"_class_name": "DDPMPipeline"}')
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch_assets("pipeline", {}, "owner/flat")[1] == str(snapshot)
    assert fetch_assets("pipeline", {}, "owner/flat", python="false")[1] == str(snapshot)
    with pytest.raises(FetchError, match="could not fetch it"):
        fetch_assets("pipeline", {}, "owner/other", python="false")


def test_the_token_goes_to_the_hub_and_not_to_its_storage(hub):
    fetch_file("owner/model", "config.json")
    assert [token for _, _, token in hub.requests] == ["Bearer t", "Bearer t", None]


def test_a_damaged_file_is_deleted(hub):
    hub.content = WEIGHTS[::-1]
    with pytest.raises(FetchError, match="arrived damaged"):
        fetch_file("owner/model", "config.json")
    hub.content = WEIGHTS
    assert fetch_file("owner/model", "config.json").read_bytes() == WEIGHTS


def test_wrong_names_are_bad_input(hub):
    with pytest.raises(InputError, match=r"does not serve owner/absent \(HTTP 404\)"):
        fetch_model("owner/absent")
    with pytest.raises(InputError, match=r"Did you mean 'config\.json'"):
        fetch_file("owner/model", "confg.json")
    with pytest.raises(InputError, match="neither a folder nor a model's name"):
        fetch_model("./no/such/folder")


def test_offline_without_a_cache_says_what_to_do(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FetchError, match=r"not cached.*HF_ENDPOINT"):
        fetch_model("owner/model")


def test_the_hubs_own_cache_is_used_only_when_whole(hub, tmp_path):
    cached = tmp_path / "hf" / "models--owner--model"
    snapshot = cached / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    for name in NEEDED:
        (snapshot / name).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    assert (fetch_model("owner/model"), hub.requests) == (snapshot, [])
    (snapshot / SHARDS[1]).unlink()
    assert fetch_model("owner/model") != snapshot


def test_a_run_fetches_the_vae_only_for_a_video(hub):
    params = upstream()
    assert Path(params["checkpoint"]).read_bytes() == WEIGHTS
    assert (Path(params["text_encoder"]) / "config.json").is_file()
    assert params["vae"].startswith("hf://")
    assert Path(upstream(save_video=True)["vae"]).is_file()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_prompts_file_is_read_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "prompts.txt"
    path.write_bytes("\r\n 一只正在睡觉的猫 \r\n\r\na dog\r\na third".encode(encoding))
    seeded = {"checkpoint": None, "text_encoder": None, "prompts_file": str(path)}
    assert upstream(samples=2, **seeded)["prompts"] == ["一只正在睡觉的猫", "a dog"]
    path.write_text("\n")
    with pytest.raises(InputError, match="holds no prompt"):
        upstream(**seeded)


def test_fetch_gets_every_ref_and_all_weights_and_a_second_one_needs_nothing(hub, cli, tmp_path):
    hashes = [commit(tmp_path / "repo", {"version": version}) for version in "12"]
    changes = [f"source.url={(tmp_path / 'repo').as_uri()}", f"source.ref={hashes[0]}", "variants.0.ref=main"]
    command = ["fetch", "sana-video-upstream", *(part for change in changes for part in ("--set", change))]
    done = cli(*command, "--json")
    assert done.returncode == 0, done.stderr
    fetched = json.loads(done.stdout)
    assert [source["commit"] for source in fetched["sources"]] == hashes
    assert [Path(weights["path"]).exists() for weights in fetched["weights"]] == [True] * 3

    (tmp_path / "repo").rename(tmp_path / "gone")
    hub.requests.clear()
    assert "Ready to run offline." in cli(*command).stdout
    assert not hub.requests


def test_a_suite_fetches_what_its_cells_need_once(hub, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "workload: {kind: hub, model: owner/model}\nvariants: [{name: same}]\n"
    )
    suite = {
        "flow": "suite",
        "name": "all",
        "models": [str(tmp_path / "job.yaml")],
        "dtypes": ["fp32", "bf16"],
    }
    assert [weights.name for weights in prefetch(config_from_data(suite)).weights] == ["owner/model"]
