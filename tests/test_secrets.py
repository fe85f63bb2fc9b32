import json

import pytest

from fusebench import runs, secrets
from fusebench.errors import InputError


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    for name in ("_known", "_referred", "_typed"):
        monkeypatch.setattr(secrets, name, set())


def test_references_are_resolved_and_their_values_hidden_whatever_their_names(monkeypatch):
    monkeypatch.setenv("MINE", "a value/with signs")
    monkeypatch.setenv("PEM", "first-line-of-it\nsecond'line\\of")
    env = secrets.resolve_env({"A": "${MINE}/a", "RAW": "$${MINE} $MINE", "B": "${PEM}"})
    assert (env["A"], env["RAW"]) == ("a value/with signs/a", "${MINE} $MINE")
    assert secrets.mask("a value/with signs, a%20value%2Fwith%20signs, first-line-of-it") == "***, ***, ***"
    assert secrets.mask(repr(env["B"])) == '"***"'


@pytest.mark.parametrize("value", ["1", "bf16", "20260301", "0,1,2,3,4,5", "/usr/no/such:/bin", "bfloat16"])
def test_a_harmless_value_of_a_reference_garbles_nothing(monkeypatch, value):
    monkeypatch.setenv("SETTING", value)
    secrets.resolve_env({"A": "${SETTING}"})
    config = {"env": {"A": "${SETTING}"}, "params": {"dtype": "bfloat16"}}
    assert secrets.storable_config(config) == config
    assert secrets.mask(f"run {value}/x") == f"run {value}/x"


def test_what_is_left_of_a_key_in_a_message_that_was_cut_is_hidden():
    key = "Zx9Lm4Vb8Nc3Rt6Yw1k7Qp2Hs5Jd0"
    secrets.remember(key)
    assert secrets.mask(f"{key[9:]} refused {key[:20]}... and {key[:14]}") == "*** refused ***... and ***"


def test_an_unset_variable_is_named():
    with pytest.raises(InputError, match=r"env\.KEY: .*NOT_SET_ANYWHERE"):
        secrets.resolve_env({"KEY": "${NOT_SET_ANYWHERE}"})


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("clone https://me:pw@git.invalid/a", "clone https://me:***@git.invalid/a"),
        ("postgresql://me:p@ss@db.invalid/a", "postgresql://me:***@db.invalid/a"),
        (f"https://{'k' * 30}@git.invalid", "https://***@git.invalid"),
        ("https://bot.invalid/send?access_token=abc&x=1", "https://bot.invalid/send?access_token=***&x=1"),
        (f"401 for hf_{'aB1' * 11}.", "401 for ***."),
    ],
)
def test_credentials_in_text_are_masked(text, masked):
    assert secrets.mask(text) == masked


def test_what_only_looks_like_a_secret_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("CLOUD_CREDENTIALS", str(tmp_path))
    monkeypatch.setenv("USE_AUTH", "1")
    data = {
        "env": {"TOKENIZERS_PARALLELISM": "false-ish", "HF_TOKEN": "${HF_TOKEN}", "KEYS": str(tmp_path)},
        "params": {"max_new_tokens": 100, "eos_token": "<|endoftext|>", "token": 123456789},
        "url": "ssh://git@git.invalid:22/a@b",
        "note": "1 call of hf_hub_download_with_many_retries",
    }
    assert secrets.storable_config(data) == secrets.mask_data(data) == data


def test_a_stored_run_holds_no_secret_and_its_config_can_still_run():
    config = {
        "description": "uses typed-in-token",
        "source": {"url": "https://me:url-password@git.invalid/a.git"},
        "workload": {
            "env": {"HF_TOKEN": "typed-in-token", "https_proxy": "http://me:proxy-pass@proxy.invalid"},
            "params": {
                "api_key": "param-secret",
                "command": ["run", "--token", "flag-secret", "--password=eq-secret"],
            },
        },
    }
    run_dir = runs.start_run("benchmark", "model", config)
    runs.finish_run(run_dir, "failed", "refused url-password, typed-in-token and flag-secret")
    stored = json.loads((run_dir / runs.CONFIG).read_text())
    assert stored["source"]["url"] == "https://git.invalid/a.git"
    assert stored["workload"]["env"] == {"HF_TOKEN": "${HF_TOKEN}", "https_proxy": "${https_proxy}"}
    everything = "".join(path.read_text() for path in run_dir.iterdir())
    assert not any(word in everything for word in ("typed-in", "url-password", "proxy-pass", "-secret"))


@pytest.mark.parametrize(
    "data",
    [
        {"factory": "/home/me/fusebench/model.py:build", "env": {"PYTHONPATH": "/opt/fusebench"}},
        {"checkpoint": "/data/hf_models_Sana_video_2b_480p_and_720p/model.pth"},
        {"command": ["run", "--use_auth_token", "--num_steps", "20", "--no-auth", "inference.py"]},
        {"concept_token": "<cat-toy>", "variants": {"per_token": "a1" * 20}},
    ],
)
def test_an_ordinary_config_is_stored_as_it_is(data, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "fusebench")
    assert secrets.storable_config(data) == secrets.mask_data(data) == data


@pytest.mark.parametrize("password", ["Kp9x2Lm", "Zq7#k2x", "x7!", "sunshine", "4821"])
def test_a_password_is_hidden_however_short_or_plain(monkeypatch, password):
    monkeypatch.setenv("MY_PASSWORD", password)
    text = "pin {0} and {0}.\nMY_PASSWORD={0}, ('{0}') \x1b[31m{0} 密码{0}错误 line\\n{0}"
    assert secrets.mask(text.format(password)) == text.format("***")
    assert secrets.mask_data({"reason": f"RuntimeError: {password}"}) == {"reason": "RuntimeError: ***"}


@pytest.mark.parametrize("password", ["Zq7#k2x", "abc", "4821", 4821])
def test_a_short_typed_password_is_not_stored_and_is_hidden_from_then_on(password):
    config = {"env": {"DB_PASSWORD": password}, "params": {"password": password}}
    stored = secrets.storable_config(config)
    assert stored == {"env": {"DB_PASSWORD": "${DB_PASSWORD}"}, "params": {"password": "***"}}
    assert secrets.mask(f"got {password}") == "got ***"


def test_a_short_reference_is_hidden_only_if_it_is_no_setting(monkeypatch):
    values = {"A": "Kp9x2Lm", "B": "4", "C": "bf16", "D": "npu:0", "E": "1e-3", "F": "close", "G": "512m"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    secrets.resolve_env({name: f"${{{name}}}" for name in values})
    assert secrets.mask(" ".join(values.values())) == "*** 4 bf16 npu:0 1e-3 close 512m"


def test_a_password_of_digits_corrupts_no_number(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "12")
    text = "0.12 12.5 112 1,12 12,000 12% 1e-12 08:12:30 20261212-121212-a-12ab12"
    assert secrets.mask(text) == text
    data = {"threads": 12, "latency_s": 12.0, "fingerprint": {"cores": "12"}}
    assert secrets.mask_data(data) == data


@pytest.mark.parametrize("word", ["faster", "finished", "test"])
def test_a_password_that_is_a_word_corrupts_no_result(monkeypatch, word):
    monkeypatch.setenv("PGPASSWORD", word)
    config = {"name": "test", "variants": [{"name": "a faster test"}], "factory": "/test/test.py:build"}
    run_dir = runs.start_run("benchmark", "test", config)
    runs.update_result(run_dir, comparisons=[{"variant": "a faster test", "verdict": "faster", "reason": ""}])
    runs.finish_run(run_dir)
    result = runs.load_result(run_dir)
    assert json.loads((run_dir / runs.CONFIG).read_text()) == config
    assert (result.status, result.comparisons[0].variant) == ("finished", "a faster test")


def test_the_password_of_a_login_is_hidden_without_its_user(monkeypatch):
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "engineer:pa55word")
    assert secrets.mask("engineer typed pa55word") == "engineer typed ***"
