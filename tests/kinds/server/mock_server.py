"""An OpenAI-style server of known speed, which can go wrong in the ways that real ones do."""

import argparse
import asyncio
import json
import math
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

WORDS = "river stone lamp over green seven music under paper winter horse glass north bread slow".split()  # noqa: SIM905

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--slots", type=int, default=1000)
parser.add_argument("--prefill-ms", type=float, default=4)
parser.add_argument("--token-ms", type=float, default=1)
parser.add_argument("--per-chunk", type=int, default=1, help="tokens in each chunk after the first")
parser.add_argument("--stall-every", type=int, default=0, help="every Nth request waits for 1 s more")
parser.add_argument("--fault", default="")
parser.add_argument("--after", type=int, default=0, help="requests that are answered before the fault")
parser.add_argument("--every", type=int, default=1, help="the fault hits every Nth request")
parser.add_argument("--strict", action="store_true", help="refuses ignore_eos, and has no log-probabilities")
parser.add_argument("--journal", type=Path, help="gets its process ids, and each prompt")
parser.add_argument("--profile-dir", type=Path)
parser.add_argument("--npu", action="store_true", help="profiles a product on the card, as vllm-ascend does")
args = parser.parse_args()


def note(**entry):
    if args.journal:
        with args.journal.open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")


class Server:
    def __init__(self):
        self.slots, self.count, self.seen, self.profiler = asyncio.Semaphore(args.slots), 0, set(), None

    async def handle(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "{}")
            await self.route(first.split()[1], headers, body, writer)
            await writer.drain()
        writer.close()

    async def route(self, path, headers, body, writer):
        def reply(status, data):
            text = json.dumps(data)
            head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(text)}"
            writer.write(f"{head}\r\n\r\n{text}".encode())

        key, given = os.environ.get("MOCK_API_KEY"), headers.get("authorization")
        if path == "/health":
            return reply(503 if args.fault == "unready" else 200, {})
        if key and given != f"Bearer {key}":
            return reply(401, {"error": f"bad key: {given}"})
        if path == "/v1/models":
            return reply(200, {"data": [{"id": "mock"}]})
        if path.endswith("_profile") and args.profile_dir:
            return reply(200, self.profile(path == "/start_profile"))
        if not path.endswith("completions"):
            return reply(404, {})
        if args.strict and "ignore_eos" in body:
            return reply(422, {"detail": "Unexpected fields in the request"})
        self.count += 1
        fault = args.fault if self.count > args.after and self.count % args.every == 0 else ""
        if fault == "refuse":
            return reply(429, {"error": f"too busy for {given}"})
        if fault == "die":
            print("RuntimeError: the engine is out of memory", flush=True)
            os._exit(3)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        while fault == "hang":
            writer.write(b": ping\n\n")
            await asyncio.sleep(0.05)
        return await self.answer(body, fault, lambda data: writer.write(f"data: {data}\n\n".encode()))

    async def answer(self, body, fault, send):
        def send_chunk(choices, **more):
            kind = "chat.completion.chunk" if is_chat else "text_completion"
            send(json.dumps({"object": kind, "choices": choices, **more}))

        is_chat = "messages" in body
        prompt = body["messages"][-1]["content"] if is_chat else body["prompt"]
        note(prompt=prompt)
        is_cached, stall_s = (
            prompt in self.seen,
            bool(args.stall_every and self.count % args.stall_every == 0),
        )
        self.seen.add(prompt)
        rng = random.Random(prompt + fault * (fault == "damaged"))
        tokens = [f" {rng.choice(WORDS)}" if fault != "loop" else "!" for _ in range(body["max_tokens"])]
        tokens = tokens[: {"short": 2, "empty": 0}.get(fault)]
        if is_chat:
            send_chunk([{"delta": {"role": "assistant", "content": ""}}])
        async with self.slots:
            first_s = time.monotonic() + stall_s + args.prefill_ms / 1000 * (not is_cached)
            sent = 0
            for end in dict.fromkeys([*range(1, len(tokens), args.per_chunk), len(tokens)] if tokens else []):
                await asyncio.sleep(first_s + (end - 1) * args.token_ms / 1000 - time.monotonic())
                own, sent = tokens[sent:end], end
                choice = {"delta": {"content": "".join(own)}} if is_chat else {"text": "".join(own)}
                if body.get("logprobs") and not args.strict:
                    tops = [{token: math.log(0.9), " other": math.log(0.05)} for token in own]
                    choice["logprobs"] = {"tokens": own, "top_logprobs": tops}
                send_chunk([choice])
        last = {"delta": {}} if is_chat else {"text": ""}
        send_chunk([last | {"finish_reason": "stop" if fault == "short" else "length"}])
        if body.get("stream_options"):
            usage = {"prompt_tokens": 10, "completion_tokens": len(tokens), "total_tokens": 10 + len(tokens)}
            details = {"prompt_tokens_details": {"cached_tokens": 10 * is_cached}}
            send_chunk([], usage=usage | details)
        send("[DONE]")

    def profile(self, starts):
        if args.npu and starts:
            import torch
            from torch_npu import profiler

            ready = profiler.tensorboard_trace_handler(str(args.profile_dir), analyse_flag=False)
            level = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)
            x = torch.ones(8, 8, device="npu:0")
            self.profiler = profiler.profile(on_trace_ready=ready, experimental_config=level)
            self.profiler.start()
            (x @ x).cpu()
        elif args.npu:
            self.profiler.stop()
        elif not starts:
            spans = {"aten::mm": 1000 * args.token_ms * random.uniform(20, 20.1), "aten::add": 100}
            common = {"ph": "X", "cat": "cpu_op", "pid": 1, "tid": 1, "args": {}}
            events = [
                common | {"name": name, "ts": 1e6 * at, "dur": spans[name]} for at, name in enumerate(spans)
            ]
            (args.profile_dir / "rank0.pt.trace.json").write_text(json.dumps({"traceEvents": events}))
        return {}


async def main():
    if args.journal:
        # As an engine's process may, it leaves the server's process group.
        note(
            child=subprocess.Popen(
                ["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ).pid
        )
    server = await asyncio.start_server(Server().handle, "127.0.0.1", args.port, backlog=2048)
    if args.fault == "bind":
        await asyncio.start_server(print, "127.0.0.1", args.port)
    print(server.sockets[0].getsockname()[1], flush=True)
    print("The key is", os.environ.get("MOCK_API_KEY"), file=sys.stderr, flush=True)
    await server.serve_forever()


asyncio.run(main())
