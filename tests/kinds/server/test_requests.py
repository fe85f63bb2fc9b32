import json
from itertools import pairwise

import httpx
import pytest

from fusebench.kinds.server.exchange import Exchange
from fusebench.kinds.server.figures import figures_of, percentile
from fusebench.kinds.server.load import Load, Turn, arrival_times
from fusebench.kinds.server.prompts import prompt_at, read_prompts
from fusebench.kinds.server.stream import Record, read_stream
from fusebench.worker.errors import BadInput
from tests.kinds.server.mocks import running

DONE = (9, "[DONE]")


def streamed(*events, status=200, new_tokens=9):
    record = Record(0, due_s=0, status=status)
    lines = [(at_s, data if isinstance(data, str) else json.dumps(data)) for at_s, data in events]
    read_stream(record, [(at_s, f"data: {line}\r\n\r\n".encode()) for at_s, line in lines], new_tokens)
    return record


def text(value, **more):
    return {"choices": [{"text": value, **more}]}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def usage(tokens):
    return {"choices": [], "usage": {"completion_tokens": tokens}}


def answer(first_s=1.0, **more):
    return Record(0, 0, chunks_s=[first_s, first_s + 1], tokens=3, **more)


def test_tokens_are_counted_by_usage_and_not_by_chunk():
    record = streamed((1, text("a")), (3, text("bcde")), (5, text("fghi")), (8, usage(9)), DONE)
    assert (record.ttft_s, record.tpot_s, record.e2e_s, record.chunks_s) == (1, 0.5, 5, [1, 3, 5])


def test_without_usage_an_answer_that_reached_its_length_has_that_many_tokens():
    assert streamed((1, text("abcd")), (2, text("efghi", finish_reason="length"))).tokens == 9
    assert streamed((1, text("a")), (2, text("b")), DONE).tokens == 2


@pytest.mark.parametrize(
    "first",
    [
        delta(reasoning="Hm"),
        delta(reasoning_content="Hm"),
        delta(tool_calls=[{"function": {"name": "add"}}]),
        text("", token_ids=[7]),
    ],
)
def test_reasoning_and_tool_calls_are_tokens_and_a_role_is_not(first):
    record = streamed((0.1, delta(role="assistant", content="")), (2, first), (3, delta(content="x")), DONE)
    assert (record.ttft_s, record.error) == (2, None)


def test_an_event_counts_when_its_last_byte_has_come():
    data, record = (
        f"data: {json.dumps(text('你好'), ensure_ascii=False)}\n\ndata:[DONE]".encode(),
        Record(0, 0, status=200),
    )
    read_stream(record, [(at, data[at : at + 1]) for at in range(len(data))], 1)
    assert (record.text, record.chunks_s, record.error) == ("你好", [data.index(b"\n")], None)


@pytest.mark.parametrize(
    ("events", "status", "cause"),
    [
        ([(1, "busy")], 429, "HTTP 429"),
        ([DONE], 200, "no token"),
        ([(1, text("a"))], 200, "cut off"),
        ([(1, text("a")), (2, {"error": "EngineDead"}), DONE], 200, "EngineDead"),
        ([(1, text("a", finish_reason="abort")), DONE], 200, "abort"),
        ([(1, "<html>")], 200, "not in OpenAI's form"),
        ([(1, "[1]")], 200, "not in OpenAI's form"),
    ],
)
def test_anything_but_a_whole_stream_is_an_error(events, status, cause):
    assert cause in streamed(*events, status=status).error


def test_both_forms_of_log_probabilities_are_read():
    old = {"tokens": ["a"], "top_logprobs": [{"a": -0.1, "b": -3}]}
    new = {
        "content": [
            {
                "token": "a",
                "top_logprobs": [{"token": k, "logprob": v} for k, v in old["top_logprobs"][0].items()],
            }
        ]
    }
    for form in (old, new):
        assert streamed((1, text("a", logprobs=form)), DONE).logprobs == [("a", {"a": -0.1, "b": -3})]


def test_a_stall_shows_in_the_tail_and_a_tail_needs_its_samples():
    figures = figures_of([Turn(10, [answer()] * 99 + [answer(7)], [])], None)
    assert (figures["ttft_p50_s"], figures["ttft_p99_s"], figures["tokens_per_s"]) == (1, 7, 30)
    assert (percentile(range(99), 99), percentile(range(9), 90), percentile(range(10), 90)) == (None, None, 9)


def test_refusing_the_slow_requests_improves_nothing():
    quick, slow, slo = [answer(1)] * 4 + [answer(2)] * 2, [answer(3)] * 4, {"ttft_s": 1.5}
    honest = figures_of([Turn(10, quick + slow, [])], slo)
    refusing = figures_of([Turn(10, quick + [Record(0, 0, error="HTTP 429")] * 4, [])], slo)
    assert (honest["ttft_p50_s"], honest["ttft_p90_s"], honest["goodput_per_s"]) == (2, 3, 0.4)
    assert (refusing["ttft_p50_s"], refusing["ttft_p90_s"], refusing["tokens_per_s"]) == (2, None, 1.8)


def sent(url, count, concurrency=1, rate_per_s=None):
    load = Load(f"{url}/v1/completions", {}, 2, concurrency, rate_per_s, timeout_s=60)
    return load.run([(at, {"prompt": str(at), "max_tokens": 2}) for at in range(count)])


def test_requests_at_a_rate_are_timed_from_when_they_were_due_however_slow_the_server():
    with running("--slots", 1, "--prefill-ms", 20) as url:
        records = sent(url, 10, rate_per_s=1000).records
    assert [record.due_s for record in records] == arrival_times(10, 1000, seed=0)
    # All ten were due within 10 ms, and the last has waited for the other nine.
    assert max(record.ttft_s for record in records) > 0.18


def test_no_cap_on_connections_holds_users_back_and_the_clients_lag_is_kept():
    with running("--prefill-ms", 1) as url:
        turn, alone = sent(url, 256, concurrency=256), sent(url, 3).records
    assert [record.tokens for record in turn.records] == [2] * 256 and len(turn.lags_s) > 256
    assert all(later.due_s == earlier.end_s for earlier, later in pairwise(alone))


def test_no_prompt_comes_twice_and_only_the_users_own_prefixes_are_shared():
    system = "You are a helpful assistant who answers in one short sentence. "
    prompts = [system + "Why?", system + "How?", "Other"]
    sequence = [prompt_at(prompts, at, "") for at in range(3000)]
    assert sequence[:3] == prompts and len(set(sequence)) == 3000
    assert sequence[3][:-4] == sequence[4][:-4] and sequence[3][:6] != sequence[5][:6]
    assert prompt_at([[{"role": "user", "content": "Hi"}]], 0, "run")[0]["content"].endswith(". Hi")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_a_file_of_prompts_is_read_as_people_save_it(tmp_path, encoding):
    prompts = ["请介绍一下北京的历史和文化", "Tell me a story"]
    forms = {
        "a.txt": "\r\n\r\n".join(prompts),
        "a.jsonl": "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\r\n" for prompt in prompts),
        "a.json": json.dumps(prompts, ensure_ascii=False),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        assert read_prompts(str(tmp_path / name), chat=False) == prompts


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no prompt"), ('"a"\n{', "line 2: not valid JSON"), ('{"text": "a"}', "line 1: give a text")],
)
def test_a_bad_file_of_prompts_names_its_line(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(BadInput, match=cause):
        read_prompts(str(tmp_path / "a.jsonl"), chat=False)


@pytest.mark.parametrize(("end", "error"), [(b"0\r\n\r\n", None), (b"", "the response broke off")])
def test_chunks_of_http_keep_their_times_and_a_response_that_breaks_off_is_an_error(end, error):
    exchange = Exchange(httpx.Request("POST", "http://127.0.0.1/", content=b"{}"), Record(0, 0), 1000)
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    exchange._arrivals = [(1, head), (2, b"3\r\nab"), (3, b"c\r\n1\r\nd\r\n" + end)]
    assert exchange.body() == [(2, b"ab"), (3, b"c"), (3, b"d")]
    assert exchange.record.status == 200 and (exchange.record.error or "").startswith(error or "")
    assert bool(exchange.record.error) == bool(error)
