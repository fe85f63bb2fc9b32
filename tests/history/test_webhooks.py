import base64
import hashlib
import hmac
import time
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from fusebench.config.history import HistorySettings, Target, load_settings
from fusebench.errors import FusebenchError, InputError
from fusebench.history import alerts
from fusebench.history.alerts import Alert
from fusebench.history.store import open_store
from fusebench.history.webhooks import send
from tests.history.past_runs import webhook

ALERT = Alert("wrong:1", "wrong", "模型", "标题", "first\nReport: last")
SECRET = "SEC-bot-signing-secret"


def signature(key, text):
    return base64.b64encode(hmac.new(key.encode(), text.encode(), hashlib.sha256).digest()).decode()


def feishu(path, body):
    fresh = abs(time.time() - int(body.get("timestamp", 0))) < 3600
    if not fresh or body["sign"] != signature(f"{body['timestamp']}\n{SECRET}", ""):
        return 200, {"code": 19021, "msg": "sign match fail"}
    return 200, {"code": 0 if body["msg_type"] == "text" and body["content"]["text"] else 19002}


def wecom(path, body):
    fits = body["msgtype"] == "text" and 0 < len(body["text"]["content"].encode()) <= 2048
    return 200, {"errcode": 0 if fits else 40058, "errmsg": ""}


def dingtalk(path, body):
    query = {key: values[0] for key, values in parse_qs(urlsplit(path).query).items()}
    fresh = abs(time.time() * 1000 - int(query.get("timestamp", 0))) < 3_600_000
    if not (fresh and query["access_token"]) or query["sign"] != signature(
        SECRET, f"{query['timestamp']}\n{SECRET}"
    ):
        return 200, {"errcode": 310000, "errmsg": "sign not match"}
    return wecom(path, body)


@pytest.mark.parametrize("bot", [feishu, dingtalk])
def test_a_bot_takes_a_signed_message_and_its_refusal_is_noticed(bot, monkeypatch):
    with webhook(bot) as (url, received):
        monkeypatch.setenv("HOOK", f"{url}/send?access_token=the-bots-key")
        monkeypatch.setenv("SIGNING", SECRET)
        send(Target(url="${HOOK}", format=bot.__name__, secret="${SIGNING}"), ALERT)
        with pytest.raises(FusebenchError, match=r"refused.*sign") as raised:
            send(Target(url="${HOOK}", format=bot.__name__, secret="another"), ALERT)
    assert "标题\\nfirst" in str(received[0][1])
    assert "the-bots-key" not in str(raised.value)


def test_wecom_gets_a_long_message_cut_to_fit_with_its_link_and_no_mention():
    with webhook(wecom) as (url, received):
        send(Target(url=url, format="wecom"), replace(ALERT, text="<@all>" + "长" * 3000 + "\nReport: last"))
    text = received[0][1]["text"]["content"]
    assert text.endswith("Report: last") and "<@" not in text


@pytest.mark.parametrize(
    ("answers", "requests"),
    [([(200, {})], 1), ([(500, {}), (302, {}), (200, {})], 3), ([None], 1), ([(404, {})] * 9, 5)],
    ids=["taken", "refused for a while", "taken without an answer", "always refused"],
)
def test_an_alert_is_sent_again_only_while_it_is_known_not_to_have_arrived(answers, requests):
    replies = iter(answers)
    with webhook(lambda *_: next(replies)) as (url, received), open_store(HistorySettings()) as store:
        for _ in range(7):
            alerts.post(store, [ALERT], {"chat": ["wrong"], "other": ["crashed"]})
            alerts.deliver(
                store, dict.fromkeys(("chat", "other"), lambda alert: send(Target(url=url), alert))
            )
    assert [body["alert_id"] for _, body in received] == ["wrong:1"] * requests


def test_a_variable_that_holds_no_web_address_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("HOOK", (tmp_path / "notes").as_uri())
    with pytest.raises(InputError, match="expected http"):
        send(Target(url="${HOOK}"), ALERT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("notify:\n  - url: ${A}\n    format: feishoo", "line 3.*Did you mean 'feishu'"),
        ("notify:\n  - format: wecom", "either 'url' or 'block'"),
        ("notify:\n  - block: perf", "type and name"),
        ("notify:\n  - {url: '${A}', format: wecom, secret: x}", "only the formats"),
        ("retention: {traces_days: 0}", "greater than 0"),
        ("notify: [http://127.0.0.1/hook/the-bots-key]", "mapping of keys"),
    ],
)
def test_bad_settings_are_refused_by_place_without_quoting_a_key(home, text, message):
    (home / "history.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as raised:
        load_settings()
    assert "the-bots-key" not in str(raised.value)
