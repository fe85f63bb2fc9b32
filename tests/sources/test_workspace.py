import pytest

from fusebench.config.source import Patch, Source
from fusebench.errors import InputError
from fusebench.sources import workspace as workspaces
from fusebench.sources.patches import PatchError
from fusebench.sources.workspace import prepare_workspace
from tests.sources.repositories import commit, git

MODEL = "# 模型\ndef scale(x):\n    y = x\n\n    return 2 * y\n"
FASTER = MODEL.replace("2 * y", "y + y")
DIFF = (
    "--- a/pkg/model.py\n+++ b/pkg/model.py\n@@ -1,5 +1,5 @@\n"
    " # 模型\n def scale(x):\n     y = x\n \n-    return 2 * y\n+    return y + y\n"
)


@pytest.fixture
def repo(tmp_path):
    commit(tmp_path / "repo", {"pkg/model.py": MODEL, ".gitignore": "*.cfg\n"})
    return tmp_path / "repo"


@pytest.fixture
def prepare(repo, tmp_path):
    def prepare(*patches, ref=None, **source):
        source = Source(**{"url": str(repo)} | source)
        return prepare_workspace(source, tmp_path / "side", ref=ref, patches=patches)

    return prepare


@pytest.fixture
def file(tmp_path):
    def file(content, name="fast.diff"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return file


def model(workspace):
    return (workspace.root / "pkg/model.py").read_bytes().decode()


def test_a_baseline_is_clean_after_a_patched_run_in_the_same_folder(prepare, repo, file):
    patched = prepare(Patch(diff=file(DIFF)))
    assert (model(patched), patched.changed) == (FASTER, ("pkg/model.py",))
    (patched.root / "left-over").touch()
    baseline = prepare()
    assert (model(baseline), baseline.diff, baseline.commit) == (MODEL, "", git(repo, "rev-parse", "HEAD"))
    assert sorted(path.name for path in baseline.root.iterdir()) == [".gitignore", "pkg"]
    assert git(repo, "status", "--porcelain") == ""


def test_the_stored_diff_holds_shared_and_own_patches_and_reproduces_them(prepare, file):
    shared = Patch(overlay=file(b"\0\1", "extra/ignored.cfg"), target="pkg")
    workspace = prepare(Patch(diff=file(DIFF)), patches=[shared])
    assert workspace.changed == ("pkg/model.py",)
    again = prepare(Patch(diff=file(workspace.diff)))
    assert (model(again), (again.root / "pkg/ignored.cfg").read_bytes()) == (FASTER, b"\0\1")


@pytest.mark.parametrize(
    "saved",
    [
        DIFF.replace("\n", "\r\n"),
        DIFF.encode("utf-8-sig"),
        DIFF.replace("\n", "\r\n").encode("utf-16"),
        DIFF.encode("gbk"),
        DIFF.rstrip("\n"),
        DIFF.replace("\n \n", "\n\n"),
        DIFF.replace(" a/", " ").replace(" b/", " "),
        DIFF.replace(" a/", " old/").replace(" b/", " new/"),
        DIFF.replace("a/pkg/model.py", "pkg/model.py.orig\t2025-01-01").replace(" b/", " "),
        "Subject: add twice\n\n" + DIFF,
    ],
    ids=range(10),
)
def test_a_diff_applies_as_people_save_it(prepare, file, saved):
    assert model(prepare(Patch(diff=file(saved)))) == FASTER


def test_a_file_keeps_its_windows_line_ends(prepare, repo, file):
    commit(repo, {"pkg/model.py": MODEL.replace("\n", "\r\n")})
    assert model(prepare(Patch(diff=file(DIFF)))) == FASTER.replace("\n", "\r\n")


def test_a_workspace_inside_another_repository_is_still_patched(prepare, tmp_path, file):
    git(tmp_path, "init", "--quiet")
    assert model(prepare(Patch(diff=file(DIFF)))) == FASTER


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DIFF.replace("y = x", "y = z"), "pkg/model.py: patch does not apply"),
        (DIFF.replace("model.py", "modle.py"), "pkg/modle.py: No such file"),
        (DIFF[:-20], "corrupt patch"),
        ("just words\n", "no unified diff"),
        ("", "no unified diff"),
        ("--- /dev/null\n+++ b/../escaped\n@@ -0,0 +1 @@\n+x\n", "invalid path"),
    ],
    ids=range(6),
)
def test_a_diff_that_does_not_apply_names_itself_and_the_file(prepare, file, tmp_path, text, message):
    with pytest.raises(PatchError, match=f"fast.diff does not apply: .*{message}"):
        prepare(Patch(diff=file(text)))
    assert not (tmp_path / "escaped").exists()


def test_a_patch_that_changes_nothing_is_refused(prepare, file):
    same = Patch(overlay=file(MODEL, "model.py"), target="pkg/model.py")
    with pytest.raises(PatchError, match=r"model\.py changes nothing"):
        prepare(same)
    with pytest.raises(PatchError, match="undoes those before it"):
        prepare(Patch(diff=file(DIFF)), same)
    with pytest.raises(PatchError, match="changes nothing"):
        prepare(Patch(code="def scale(x):\n  y = x\n  return 2 * y", target="pkg/model.py:scale"))


def test_an_overlay_folder_is_laid_over_the_top(prepare, file, tmp_path):
    file(FASTER, "overlay/pkg/model.py")
    file("", "overlay/pkg/new.py")
    assert prepare(Patch(overlay=str(tmp_path / "overlay"))).changed == ("pkg/model.py", "pkg/new.py")


def test_a_new_script_in_an_overlay_stays_executable(prepare, file, tmp_path):
    file("", "overlay/run.sh")
    (tmp_path / "overlay" / "run.sh").chmod(0o755)
    assert (prepare(Patch(overlay=str(tmp_path / "overlay"))).root / "run.sh").stat().st_mode & 0o100


def test_no_patch_writes_through_a_link_to_the_outside(prepare, repo, file, tmp_path):
    outside = file(MODEL, "outside/model.py")
    (repo / "link").symlink_to(tmp_path / "outside")
    commit(repo, {})
    for patch in (
        Patch(overlay=file(FASTER, "model.py"), target="link/model.py"),
        Patch(code=FASTER, target="link/model.py:scale"),
        Patch(diff=file(DIFF.replace("pkg/", "link/"))),
    ):
        with pytest.raises(PatchError):
            prepare(patch)
    assert (tmp_path / outside).read_text() == MODEL


def test_a_function_comes_from_a_file_and_a_wrong_target_gets_a_hint(prepare, file):
    code = file("def one(x):\n    return 1\n\ndef two(x):\n    return 2\n".encode("utf-16"), "fast.py")
    workspace = prepare(Patch(function=f"{code}:two", target="pkg/model.py:scale"))
    assert model(workspace) == "# 模型\ndef scale(x):\n    return 2\n"
    with pytest.raises(PatchError, match=r"no file pkg/modle\.py\. Did you mean 'pkg/model\.py'"):
        prepare(Patch(function=code, target="pkg/modle.py:scale"))


def test_a_local_repository_resolves_every_kind_of_ref(prepare, repo, caplog):
    first = git(repo, "rev-parse", "HEAD")
    git(repo, "tag", "-a", "v1", "-m", "one")
    git(repo, "update-ref", "refs/remotes/origin/theirs", first)
    second = commit(repo, {"pkg/model.py": FASTER})
    for ref in (first, first[:8], "v1", "HEAD~1", "theirs"):
        assert (prepare(ref=ref).commit, model(prepare(ref=ref))) == (first, MODEL)
    with pytest.raises(InputError, match=r"no commit, tag or branch 'mian'\. Did you mean 'main'"):
        prepare(ref="mian")
    (repo / "pkg/model.py").write_text("unfinished")
    assert (prepare().commit, model(prepare())) == (second, FASTER)
    assert "uncommitted changes" in caplog.text


def test_a_plain_folder_is_copied_and_has_no_commit(prepare, file, tmp_path, monkeypatch):
    for name, text in {"pkg/model.py": MODEL, ".gitignore": "*.pth\n", "big.pth": "x" * 999}.items():
        file(text, f"unpacked/{name}")
    for name in ("result.json", "config.json"):
        file("{}", f"unpacked/out/run/{name}")
    url = str(tmp_path / "unpacked")
    workspace = prepare(Patch(diff=file(DIFF)), url=url)
    assert (workspace.commit, model(workspace)) == (None, FASTER)
    assert sorted(path.name for path in workspace.root.iterdir()) == [".gitignore", "pkg"]
    assert (tmp_path / "unpacked/pkg/model.py").read_text() == MODEL
    with pytest.raises(InputError, match="has no ref 'v1'"):
        prepare(url=url, ref="v1")
    monkeypatch.setattr(workspaces, "MAX_FOLDER_BYTES", 10)
    with pytest.raises(InputError, match="too much to copy"):
        prepare(url=url)


def test_a_workspace_never_replaces_its_own_source(repo):
    with pytest.raises(InputError, match="holds the source itself"):
        prepare_workspace(Source(url=str(repo)), repo)
    assert (repo / "pkg/model.py").exists()


def test_a_link_within_a_plain_folder_leads_to_the_patched_copy(prepare, file, tmp_path):
    file(MODEL, "plain/pkg/model.py")
    (tmp_path / "plain/alias").symlink_to("pkg")
    workspace = prepare(Patch(diff=file(DIFF)), url=str(tmp_path / "plain"))
    assert (workspace.root / "alias/model.py").read_bytes().decode() == FASTER
