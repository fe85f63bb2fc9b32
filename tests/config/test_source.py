import pytest

from fusebench.config.loading import load_config
from fusebench.errors import InputError


def small(*overrides):
    return load_config("sana-video-upstream-small", overrides)


def test_paths_start_at_the_config_and_a_name_alone_is_a_diff(tmp_path):
    for name in ("a.diff", "fast.py"):
        (tmp_path / name).touch()
    (tmp_path / "job.yaml").write_text(
        "workload: {}\nvariants: [{name: same}]\nsource:\n  url: .\n  ref: 0812e45\n"
        "  mirrors: ['git@example.invalid:a/b.git']\n"
        "  patches: [a.diff, {function: 'fast.py:go', target: 'm.py:A.f'}]\n"
    )
    source = load_config(tmp_path / "job.yaml").source
    assert (source.url, source.ref, source.mirrors) == (
        str(tmp_path),
        "0812e45",
        ["git@example.invalid:a/b.git"],
    )
    assert (source.patches[0].diff, source.patches[1].function) == (
        f"{tmp_path}/a.diff",
        f"{tmp_path}/fast.py:go",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("source.url=/no/such/clone", "does not exist"),
        ("source.url=--upload-pack=x", "expected a repository's URL"),
        ("source.url=https://me:secret@example.invalid/a.git", "credential helper"),
        ("source.ref=--all", "not a commit hash, tag or branch"),
        ("source.commit=abc", "Valid here: url, ref"),
        ("source.patches=[{}]", "exactly one of"),
        ("source.patches=[{code: x, target: m.py}]", "name the function"),
        ("source.patches=[{overlay: ., target: ../up}]", "inside the repository"),
        ("workload.params.model_path=x", "Did you mean 'checkpoint'"),
        ("workload.params.checkpoint=owner/name/file.pth", "starts with hf://"),
        ("workload.params.checkpoint=hf://owner/name", "hf://owner/name/path/file.pth"),
        ("workload.params.checkpoint=.", "must be a file"),
        ("workload.params.config=configs/sana_video_config/x.yaml", "starts with source:"),
        ("workload.params.config=source:../x.yaml", "inside the repository"),
        ("workload.params.height=100", "multiple of 16"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(override, message):
    with pytest.raises(InputError, match=message) as refusal:
        small(override)
    assert "secret" not in str(refusal.value)


def test_the_full_preset_is_the_protocol_that_users_follow():
    config = load_config("sana-video-upstream")
    protocol = {"cfg_scale": 6, "motion_score": 30, "flow_shift": 8, "steps": 20, "fp32_attention": False}
    assert protocol.items() <= config.workload.params.items()
    assert (config.device, config.profile.steps) == ("npu:0", 10)
    assert config.source.ref == small().source.ref == "08c656c373ab58991452aa1e3fc912428f32ae9f"
