import gzip
import json
import random

import numpy as np
import pytest

from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze
from fusebench.profiles.readers import trace_events
from fusebench.profiles.readers.nesting import Tree
from fusebench.profiles.readers.trace_events import TraceFile
from fusebench.profiles.tables import Spans
from tests.profiles.captures import event, kineto, launch, ops_of

# Names and arguments that look like the end of an event.
EVENTS = [event(f'op{at} }}, {{"ph": ]', 10 * at, 5, nested=[{"a": 1}, {"b": "算子"}]) for at in range(40)]


def names_in(path):
    file = TraceFile(path)
    return [event.name for batch in file for event in batch], file.fault


@pytest.mark.parametrize("chunk", [7, 100, 1000, 1 << 20])
@pytest.mark.parametrize("wrapped", [False, True])
def test_events_are_the_same_wherever_the_chunks_end(tmp_path, monkeypatch, chunk, wrapped):
    monkeypatch.setattr(trace_events, "_CHUNK_BYTES", chunk)
    path = tmp_path / "t.json"
    path.write_text(
        json.dumps({"traceEvents": EVENTS, "after": [{}, {}]} if wrapped else EVENTS, ensure_ascii=False)
    )
    assert names_in(path) == ([event["name"] for event in EVENTS], "")


def test_a_trace_cut_anywhere_gives_its_whole_events_and_says_so(tmp_path):
    data, path = json.dumps(EVENTS, ensure_ascii=False).encode(), tmp_path / "t.json"
    for cut in [len(data) - 1, *random.Random(1).sample(range(1, len(data)), 60)]:
        path.write_bytes(data[:cut])
        names, fault = names_in(path)
        assert len(names) == data[:cut].count(b"]}}")
        assert "t.json is cut off" in fault


def test_a_cut_off_archive_is_incomplete(tmp_path):
    path = tmp_path / "t.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": EVENTS}).encode())[:-120])
    analysis = analyze(path)
    assert 0 < len(ops_of(analysis)) < 40
    assert analysis.gaps
    assert not analysis.devices[0].ops_whole


def test_a_cuda_trace_cut_before_its_kernels_is_not_taken_for_a_cpus(tmp_path):
    path = kineto(tmp_path / "t.json", [event("aten::add", 0, 9), *launch("add_kernel", 1, 5, 3)])
    path.write_text(path.read_text().partition("add_kernel")[0])
    (device,) = analyze(path).devices
    assert (device.kind, device.kernel_total_us, device.ops) == ("cuda", None, None)


def test_control_bytes_and_invalid_utf8_are_kept_as_text(tmp_path):
    path = kineto(tmp_path / "t.json", [event("aXb", 0, 1), event("cYd", 2, 2), event("eZf", 5, 3)])
    path.write_bytes(
        path.read_bytes().replace(b"aXb", b"a\x01b").replace(b"Y", b"\xff").replace(b"Z", b"\\ud800")
    )
    analysis = analyze(path)
    assert (list(ops_of(analysis)), analysis.gaps) == (["e\\ud800f", "c\\xffd", "a\x01b"], [])


def test_endless_nesting_and_expansion_are_refused(tmp_path, monkeypatch):
    (tmp_path / "deep.json").write_text("[" * 200_000)
    with pytest.raises(InputError, match=r"deep\.json"):
        analyze(tmp_path / "deep.json")
    monkeypatch.setattr(trace_events, "MAX_EVENT_BYTES", 3 << 20)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b"[]" + b" " * (8 << 20)))
    with pytest.raises(InputError, match="expands more than 500 times"):
        analyze(tmp_path / "t.json.gz")


def test_any_value_in_any_field_gives_a_result_or_a_message(tmp_path):
    chance, read = random.Random(2), 0
    clean = [
        event("ProfilerStep#1", 0, 50),
        event("aten::add", 1, 9),
        *launch("k", 2, 5, 3),
        *launch("k", 4, 9, 3),
    ]
    for _ in range(200):
        events = json.loads(json.dumps(clean))
        chosen = chance.choice(events)
        place = chance.choice([chosen, chosen, chosen["args"] or chosen])
        place[chance.choice(list(place))] = chance.choice([None, -5, 1e300, 10**30, "", "x", [], {}, True])
        read += len(analyze(kineto(tmp_path / "t.json", events)).devices)
    assert read >= 200


def test_each_call_gets_its_nearest_enclosing_call_as_parent():
    chance = random.Random(3)

    def calls(start, end, parent):
        edges = sorted(chance.sample(range(start + 1, end), min(end - start - 1, 8) // 2 * 2))
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            yield first, last, parent
            yield from calls(first, last, first)

    rows = list(calls(0, 100_000, None))
    chance.shuffle(rows)
    starts, ends, _ = zip(*rows, strict=True)
    tree = Tree(Spans(start_ns=starts, duration_us=(np.array(ends) - starts) / 1000))
    found = {
        int(start): None if at < 0 else int(tree.spans.start_ns[at])
        for start, at in zip(tree.spans.start_ns, tree.parents, strict=True)
    }
    assert found == {start: parent for start, _, parent in rows}
    assert tree.spans.self_us.sum() == pytest.approx(tree.spans.duration_us[tree.parents < 0].sum())
