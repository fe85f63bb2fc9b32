"""file:// URLs go through the same git protocol as https:// ones."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusebench.config.source import Source
from fusebench.errors import InputError
from fusebench.sources import remote
from fusebench.sources.cache import FetchError
from fusebench.sources.remote import fetch_commit
from fusebench.sources.workspace import prepare_workspace
from tests.sources.repositories import commit, git


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSE_S", 0)


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "repo"


@pytest.fixture
def commits(repo):
    hashes = [commit(repo, {"version": str(number)}) for number in range(3)]
    git(repo, "tag", "-a", "v1", "-m", "one", hashes[1])
    git(repo, "config", "uploadpack.allowFilter", "true")
    return hashes


@pytest.fixture
def source(repo, commits):
    return Source(url=repo.as_uri())


@pytest.fixture
def silent_url():
    """A server of our own that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        yield server, f"git://127.0.0.1:{server.getsockname()[1]}/repo"


def test_each_kind_of_ref_fetches_one_commit_and_then_works_offline(source, repo, commits, tmp_path, caplog):
    refs = {commits[0][:8]: 0, commits[0].upper(): 0, "v1": 1, "main": 2, "HEAD": 2}
    for ref, number in refs.items():
        store, found = fetch_commit(source, ref)
        assert found == git(store, "rev-list", "--all") == commits[number]
    repo.rename(tmp_path / "gone")
    assert fetch_commit(source, commits[2][:10])[1] == commits[2]
    assert fetch_commit(source, commits[0])[1] == commits[0]
    assert "out of reach" not in caplog.text
    for ref, number in refs.items():
        assert (prepare_workspace(source, tmp_path / "side", ref=ref).root / "version").read_text() == str(
            number
        )
    assert "out of reach" in caplog.text


def test_a_branch_is_followed_when_it_moves_and_refused_when_it_is_deleted(source, repo):
    git(repo, "switch", "-c", "work")
    fetch_commit(source, "work")
    newer = commit(repo, {"version": "new"})
    assert fetch_commit(source, "work")[1] == newer
    git(repo, "branch", "-m", "done")
    with pytest.raises(InputError, match="no such branch"):
        fetch_commit(source, "work")


def test_a_mirror_stands_in_for_the_url(repo, commits, tmp_path):
    source = Source(url=(tmp_path / "absent").as_uri(), mirrors=[repo.as_uri()])
    assert fetch_commit(source, "v1")[1] == commits[1]


def test_a_server_that_will_not_send_one_commit_gives_it_from_its_history(source, commits, monkeypatch):
    settings = {"COUNT": "1", "KEY_0": "protocol.version", "VALUE_0": "0"}
    for name, value in settings.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    store, _ = fetch_commit(source, commits[0])
    assert git(store, "rev-list", "--all") == commits[0]


@pytest.mark.parametrize(
    ("ref", "message"),
    [("mian", "Did you mean 'main'"), ("abcdef12", "no such commit"), ("a" * 40, "no such commit")],
)
def test_an_unknown_ref_is_bad_input(source, ref, message):
    with pytest.raises(InputError, match=message):
        fetch_commit(source, ref)


def test_a_silent_server_runs_into_the_time_limit_on_each_attempt(silent_url, caplog):
    caplog.set_level("INFO", "fusebench")
    with pytest.raises(FetchError, match=r"(?s)in 2 attempt.*timed out.*source\.mirrors"):
        fetch_commit(Source(url=silent_url[1], timeout_s=0.3, retries=1), "main")
    assert caplog.text.count("timed out") == 2


def test_a_fetch_that_is_killed_leaves_nothing_that_counts_and_no_lock(
    silent_url, repo, commits, home, monkeypatch
):
    server, url = silent_url
    script = (
        "import sys; from fusebench.sources.remote import Source, fetch_commit;"
        "fetch_commit(Source(url=sys.argv[1]), sys.argv[2])"
    )
    with subprocess.Popen([sys.executable, "-c", script, url, commits[1]]) as process:
        connection, _ = server.accept()
        process.kill()
    with connection:
        connection.settimeout(120)
        while connection.recv(1024):  # ends once git has died too
            pass
    assert list(home.glob("cache/git/*/partial"))
    assert not list(home.glob("cache/commits/*"))

    server.close()
    store, _ = fetch_commit(Source(url=url, mirrors=[repo.as_uri()]), commits[1])
    assert git(store, "show", "fetched:version") == "1"
    assert not list(home.glob("cache/git/*/partial"))


def test_concurrent_runs_share_one_download(source, commits, tmp_path, caplog):
    caplog.set_level("INFO", "fusebench")
    with ThreadPoolExecutor(4) as pool:
        sides = list(
            pool.map(lambda at: prepare_workspace(source, tmp_path / str(at), ref=commits[1]), range(4))
        )
    assert [(side.root / "version").read_text() for side in sides] == ["1"] * 4
    assert caplog.text.count("Fetching commit") == 1


def test_a_branch_whose_name_starts_its_commits_hash_is_still_followed(source, repo, commits):
    name = commits[2][0]
    git(repo, "switch", "-c", name)
    fetch_commit(source, name)
    newer = commit(repo, {"version": "new"})
    assert fetch_commit(source, name)[1] == newer


def test_a_branch_that_a_mirror_resolved_comes_with_a_warning(repo, commits, tmp_path, caplog):
    source = Source(url=(tmp_path / "absent").as_uri(), mirrors=[repo.as_uri()])
    fetch_commit(source, commits[0])
    assert "may lag" not in caplog.text
    fetch_commit(source, "main")
    assert "may lag" in caplog.text
