#!/usr/bin/env python3
"""Starts `warpline serve` on loopback and puts it under load. Needs only the standard library.

  chat      one streamed chat request alone, then 32 at once; needs a real model
  soak      1,000 streams of mixed lengths, some of which leave, on a cache small enough to preempt
  decode    decode speed with a JSON schema and with sampling, against plain greedy decoding
  overhead  throughput streamed over HTTP, against the engine's own
  batch     throughput of `warpline run-batch`, against the engine's own

Flags after `--` go to warpline. The exit status is 1 if a check fails.
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from local_server import HOST, Json, serve

CAPITALS = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Germany", "Berlin")]
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["reader", "writer", "owner"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
# No reply of a few hundred tokens can finish this.
ENDLESS_SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}

failed_checks: list[str] = []


def check(holds: bool, claim: str) -> None:
    print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)
    if not holds:
        failed_checks.append(claim)


@dataclass
class Server:
    pid: int
    port: int

    async def pieces(self, path: str, body: Json | None = None) -> AsyncGenerator[bytes, None]:
        """The raw answer to a request, as it arrives. Closing the iterator hangs up."""
        reader, writer = await asyncio.open_connection(HOST, self.port)
        try:
            method, text = ("GET", "") if body is None else ("POST", json.dumps(body))
            head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(text)}"
            writer.write(f"{head}\r\n\r\n{text}".encode())
            while piece := await reader.read(1 << 16):
                yield piece
        finally:
            writer.close()

    async def ask(self, path: str, body: Json | None = None) -> str:
        return body_of(b"".join([piece async for piece in self.pieces(path, body)]))

    async def metrics(self) -> dict[str, float]:
        lines = re.findall(r"^warpline_(\w+) (\S+)$", await self.ask("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def memory_mib(self) -> dict[str, float]:
        status = Path(f"/proc/{self.pid}/status").read_text()
        memory = {"host": int(status.split("VmRSS:")[1].split()[0]) / 1024}
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            memory["GPU"] = sum(map(float, subprocess.check_output(query, timeout=30).split()))
        return memory


def body_of(answer: bytes) -> str:
    head, _, rest = answer.partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise ValueError(f"{head[:30]!r}: {rest[:300]!r}")
    if b"transfer-encoding: chunked" in head:
        # Sizes and chunks alternate, and no event holds a carriage return.
        rest = b"".join(rest.split(b"\r\n")[1::2])
    return rest.decode()


def events_of(stream: str) -> list[str]:
    *events, last = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: ")] or [""]
    if last != "[DONE]" or events[-1].startswith('{"error"'):
        raise ValueError(f"the stream ends with {stream[-300:]!r}")
    return events


@contextmanager
def serving(args: argparse.Namespace, *flags: str) -> Iterator[Server]:
    with serve([args.binary, "serve", args.model, *flags, *args.flags]) as local:
        yield Server(local.process.pid, local.port)
        local.process.terminate()
        check(local.process.wait(70) == 0, "the server exits with status 0 on SIGTERM")
        print("the server's log, less its replies:", local.notes(), sep="\n")


async def chat(args: argparse.Namespace) -> None:
    async def knows(country: str, capital: str) -> bool:
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        request = {"messages": messages, "temperature": 0, "max_tokens": 48, "stream": True}
        events = events_of(await server.ask("/v1/chat/completions", request))
        reply = "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
        print(f"  {len(events)} chunks: {reply[:80]!r}")
        return capital in reply

    with serving(args) as server:
        check(await knows(*CAPITALS[0]), "a reply alone names the capital")
        answers = await asyncio.gather(*(knows(*pair) for pair in CAPITALS * 8))
        check(all(answers), f"{sum(answers)} of {len(answers)} replies at once name the capital")


async def soak_request(server: Server, rng: random.Random, longest: int, patience_s: float) -> str:
    """Sends one streamed request of random shape, and says how it ended."""
    prompt = rng.choice([[], [7] * 48]) + rng.choices(range(200), k=int(longest ** rng.random()))
    max_tokens = int(longest ** rng.uniform(0.3, 1))
    request = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": rng.choice([0, 1])}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    # One in ten leaves at a random time, most often while it waits, and one in ten in the middle of its reply.
    seconds, events = rng.choices([(None, None), (rng.uniform(0, 3), None), (None, max_tokens // 2)], [8, 1, 1])[0]

    async def read() -> str:
        answer, count = bytearray(), 0
        async with aclosing(server.pieces("/v1/completions", request)) as pieces:
            async for piece in pieces:
                answer += piece
                count += piece.count(b"data: ")
                if events is not None and count > events:
                    return "left"
        *chunks, last = events_of(body_of(bytes(answer)))
        if not len(chunks) - 1 == json.loads(last)["usage"]["completion_tokens"] == max_tokens:
            raise ValueError(f"{len(chunks) - 1} chunks for {max_tokens} tokens")
        return "finished"

    try:
        return await asyncio.wait_for(read(), seconds or patience_s)
    except asyncio.TimeoutError:
        return "left" if seconds else "stuck"
    except (OSError, ValueError) as error:
        return f"failed: {error}"


async def soak(args: argparse.Namespace) -> None:
    outcomes: Counter[str] = Counter()
    memory: list[dict[str, float]] = []
    slowest_health_s = 0.0

    async def client(seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < end:
            outcomes[await soak_request(server, rng, args.longest, args.patience)] += 1

    with serving(args, "--kv-cache-tokens", str(args.cache_tokens)) as server:
        end = time.monotonic() + args.seconds
        clients = asyncio.gather(*map(client, range(args.streams)))
        while time.monotonic() < end:
            await asyncio.sleep(args.seconds / 12)
            asked = time.monotonic()
            await server.ask("/health")
            slowest_health_s = max(slowest_health_s, time.monotonic() - asked)
            memory.append(await asyncio.to_thread(server.memory_mib))
            now = await server.metrics()
            shown = ["requests_running", "requests_waiting", "generation_tokens_total", "preemptions_total"]
            print(" ", *(f"{name} {now[name]:.0f}," for name in shown), f"MiB {memory[-1]}", flush=True)
        await clients
        await asyncio.sleep(1)

        now = await server.metrics()
        check("finished" in outcomes and set(outcomes) <= {"finished", "left"}, f"none failed or stuck: {outcomes}")
        check(now["preemptions_total"] > 0, f"there were preemptions: {now['preemptions_total']:.0f}")
        held = {name: now[name] for name in ["kv_pages_in_use", "requests_running", "requests_waiting"]}
        check(not any(held.values()), f"nothing is left: {held}")
        check(slowest_health_s < 1, f"/health answers within a second: at worst {slowest_health_s:.3f} s")
        for kind in memory[0]:
            half = max(len(memory) // 2, 1)
            early, late = (max(sample[kind] for sample in part) for part in (memory[:half], memory))
            check(late <= early * 1.02 + 8, f"{kind} memory is flat: {early:.0f} MiB by half time, then {late:.0f}")
        context = json.loads(await server.ask("/v1/models"))["data"][0]["max_model_len"]
        filling = server.ask("/v1/completions", {"prompt": [9] * (context - 1), "max_tokens": 1})
        usage = json.loads(await asyncio.wait_for(filling, args.patience))["usage"]
        check(usage["total_tokens"] == context, f"one request can still take {context} of {args.cache_tokens} tokens")


async def decode(args: argparse.Namespace) -> None:
    rng = random.Random(0)

    async def seconds(batch: int, tokens: int, fields: Json) -> float:
        prompts = [rng.choices(range(200), k=128) for _ in range(batch)]
        request = {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True, "temperature": 0} | fields
        started = time.perf_counter()
        usage = json.loads(await server.ask("/v1/completions", request))["usage"]
        assert usage["completion_tokens"] == batch * tokens, usage
        return time.perf_counter() - started

    async def rate(batch: int, fields: Json) -> float:
        await seconds(batch, 4, fields)
        times = [await seconds(batch, args.tokens + 1, fields) - await seconds(batch, 1, fields) for _ in range(3)]
        return batch * args.tokens / statistics.median(times)

    schema: Json = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ENDLESS_SCHEMA}}}
    cases = [("a schema", schema, (1, 32), 0.85), ("top-p", {"temperature": 0.8, "top_p": 0.9}, (1, 64), 0.95)]
    with serving(args, "--no-prefix-cache") as server:
        for name, fields, batches, floor in cases:
            for batch in batches:
                plain, other = await rate(batch, {}), await rate(batch, fields)
                speeds = f"{other:.1f} tokens/s with {name}, {plain:.1f} greedy"
                check(other >= floor * plain, f"batch {batch}: {speeds}: {other / plain:.1%}, at least {floor:.0%}")


async def overhead(args: argparse.Namespace) -> None:
    def bench(*flags: str) -> Json:
        return json.loads(subprocess.check_output([args.binary, "bench", *flags, "--json"], timeout=args.limit))

    [own] = bench(args.model, "--workload", "throughput", "--tokens", str(args.tokens), *args.flags)["results"]
    load = ["--requests", "256", "--concurrency", "256", "--prompt-tokens", "512", "--tokens", str(args.tokens)]
    with serving(args, "--no-prefix-cache") as server:
        runs = [bench("serve", "--url", f"http://{HOST}:{server.port}", *load) for _ in range(4)]
        streamed = statistics.median(run["output_tokens_per_s"] for run in runs[1:])
        speeds = f"{streamed:.0f} tokens/s streamed, {own['value']:.0f} in the engine"
        check(streamed >= 0.9 * own["value"], f"{speeds}: {streamed / own['value']:.1%}, at least 90%")


async def batch(args: argparse.Namespace) -> None:
    command = [args.binary, "bench", args.model, "--workload", "throughput", "--tokens", str(args.tokens), "--json"]
    [own] = json.loads(subprocess.check_output([*command, *args.flags], timeout=args.limit))["results"]
    speeds = []
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/in", "w") as lines:
            for number in range(own["batch"]):
                prompt = random.choices(range(256), k=own["prompt_tokens"])
                body = {"prompt": prompt, "max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
                print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=lines)
        for run in range(3):
            files = ["-i", f"{folder}/in", "-o", f"{folder}/out{run}"]
            command = [args.binary, "run-batch", args.model, *files, "--no-prefix-cache", "--max-num-seqs=256"]
            env = os.environ | {"WARPLINE_LOG": "info"}
            log = subprocess.check_output([*command, *args.flags], stderr=subprocess.STDOUT, text=True, env=env)
            [speed] = re.findall(rf"generated {own['batch'] * args.tokens} tokens in .* s, (\S+) a second", log)
            speeds.append(float(speed))
    ours = statistics.median(speeds)
    both = f"{ours:.0f} tokens/s in a batch, {own['value']:.0f} in the engine"
    check(ours >= 0.95 * own["value"], f"{both}: {ours / own['value']:.1%}, at least 95%")


def main() -> None:
    modes = {mode.__name__: mode for mode in (chat, soak, decode, overhead, batch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("binary")
    parser.add_argument("model")
    for flag, default, meaning in [
        ("--seconds", 120, "soak: how long new requests are sent"),
        ("--streams", 1000, "soak: clients at once"),
        ("--longest", 1024, "soak: the most tokens in a prompt, and in a reply"),
        ("--cache-tokens", 16384, "soak: the size of the KV cache"),
        ("--patience", 150, "soak: the seconds after which a request counts as stuck"),
        ("--tokens", 256, "decode, overhead and batch: the tokens in a reply"),
        ("--limit", 420, "the seconds after which the run is given up"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} [{default}]")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split], argparse.Namespace(flags=sys.argv[split + 1 :]))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    asyncio.run(asyncio.wait_for(modes[args.mode](args), args.limit))
    sys.exit(1 if failed_checks else 0)


if __name__ == "__main__":
    main()
