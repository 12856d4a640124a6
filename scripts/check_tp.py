#!/usr/bin/env python3
"""Checks tensor parallelism with real NCCL and graphs, on a machine that has the binary and one GPU.

A two-layer model is split over 2 and 4 ranks that share the card, in bf16 and int4. Its scores, with and without
--decode, must match one rank's. Then a split server must stream a reply, and exit when a worker is killed under one.
Last, drafts, a schema, a forced tool call and the prefix cache must work together on a split model with an FP8 cache.
Flags that this script does not know go to the binary:

    scripts/check_tp.py target/release/warpline --deterministic
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from local_server import Json, LocalServer, serve

MODEL = str(Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tiny" / "qwen2")
LINES = "".join(json.dumps({"tokens": [(7 * index + 3) ** 2 % 300 for index in range(n)]}) + "\n" for n in (12, 5))
# An all-reduce on a shared card takes milliseconds, and warming up makes some for every batch size.
SMALL = ["--max-num-seqs=4", "--max-num-batched-tokens=32", "--kv-cache-tokens=2048"]
# Ranks sum in another order, which moves bf16 activations by a last bit here and there.
MAX_MEAN_ERROR_NATS = 0.05
COLOURS = ["red", "green"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}


class Failure(Exception):
    """A check did not hold."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


class Checks:
    def __init__(self, binary: str, card: str, flags: list[str], timeout: float) -> None:
        self.binary, self.card, self.flags, self.timeout = binary, card, flags, timeout

    def command(self, name: str, ranks: int, *flags: str) -> list[str]:
        devices = ",".join([self.card] * ranks)
        return [self.binary, name, MODEL, f"--tp={ranks}", f"--devices={devices}", *SMALL, *flags, *self.flags]

    def score(self, ranks: int, *flags: str) -> list[float]:
        command = self.command("score", ranks, "--json", *flags)
        run = subprocess.run(command, input=LINES, capture_output=True, text=True, timeout=self.timeout)
        require(run.returncode == 0, f"--tp {ranks}: exit status {run.returncode}: {run.stderr[-1000:]}")
        return [float(value) for line in run.stdout.splitlines() for value in json.loads(line)["logprobs"]]

    def compare(self, ranks: int, *flags: str) -> str:
        errors = [abs(a - b) for a, b in zip(self.score(1, *flags), self.score(ranks, *flags), strict=True)]
        mean = sum(errors) / len(errors)
        found = f"mean error {mean:.4f}, max {max(errors):.3f} over {len(errors)} tokens"
        require(mean < MAX_MEAN_ERROR_NATS, found)
        return found

    def events(self, server: LocalServer, tokens: int) -> Iterator[str]:
        body = {"model": MODEL, "prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        deadline = time.monotonic() + self.timeout
        with server.open("/v1/completions", body, self.timeout) as reply:
            for line in reply:
                require(time.monotonic() < deadline, "the stream did not end in time")
                if line.startswith(b"data: "):
                    yield line[6:].decode().strip()

    def serve(self) -> str:
        with serve(self.command("serve", 2), self.timeout) as server:
            return self.talk_to(server)

    def talk_to(self, server: LocalServer) -> str:
        *_, usage, done = self.events(server, 16)
        require(done == "[DONE]" and json.loads(usage)["usage"]["completion_tokens"] == 16, f"{usage} {done}")

        stream = self.events(server, 2000)
        next(stream)
        [worker] = children(server.process.pid)
        killed = time.monotonic()
        os.kill(worker, signal.SIGKILL)
        require(any('"error"' in event for event in stream), "the stream got no error")
        status = server.process.wait(self.timeout)
        require(status == 1 and "rank 1" in server.log(), f"exit status {status}")
        return f"16 tokens streamed; exit {time.monotonic() - killed:.1f} s after rank 1 was killed"

    def features(self) -> str:
        """Under --deterministic, neither drafts nor a cached prefix may change a bit."""
        flags = ["--deterministic", "--quant=int4", "--kv-cache-dtype=fp8"]
        # Two favoured tokens make a reply that repeats itself, and so has drafts.
        body = {"model": MODEL, "prompt": [5, 6] * 20, "max_tokens": 24, "temperature": 0, "logprobs": 1}
        body["logit_bias"] = {"5": 30, "6": 30}

        def complete(server: LocalServer) -> Json:
            return json.loads(server.call("/v1/completions", body))["choices"][0]

        with serve(self.command("serve", 2, *flags), self.timeout) as server:
            plain = complete(server)
        with serve(self.command("serve", 2, *flags, "--speculate=ngram"), self.timeout) as server:
            require(complete(server) == plain, "drafts changed the reply")
            require(complete(server) == plain, "the prefix cache changed the reply")
            drafts, hits = server.counter("accepted_draft"), server.counter("prefix")
            require(drafts > 0 and hits > 0, f"{drafts} drafts were accepted, and {hits} tokens were cached")
            answer = ask(
                server, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
            )
            tool = {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}
            [call] = ask(server, tools=[tool], tool_choice=tool)["tool_calls"]
            for text in (answer["content"], call["function"]["arguments"]):
                require(json.loads(text) in [{"colour": colour} for colour in COLOURS], f"{text!r} breaks the schema")
        return f"the same reply with {drafts} drafts and from the cache; the schema held"


def ask(server: LocalServer, **fields: object) -> Json:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100, **fields}
    return json.loads(server.call("/v1/chat/completions", body))["choices"][0]["message"]


def children(parent: int) -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"PPid:\t{parent}\n" in status.read_text():
                yield int(status.parent.name)
        except OSError:
            continue


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary")
    parser.add_argument("--device", default="cuda", help="cuda, or cpu to try the script (default: %(default)s)")
    parser.add_argument("--card", default="0", help="the GPU that the ranks share (default: %(default)s)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose name holds this")
    parser.add_argument("--jobs", type=int, default=3, help="checks at a time (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=45, help="seconds for a run (default: %(default)s)")
    args, flags = parser.parse_known_args()

    checks = Checks(args.binary, args.card, [f"--device={args.device}", *flags], args.timeout)
    cases: dict[str, Callable[[], str]] = {"serve tp2": checks.serve, "features tp2": checks.features}
    for ranks in (2, 4):
        for quant in ("none", "int4"):
            cases[f"prefill tp{ranks} quant={quant}"] = partial(checks.compare, ranks, f"--quant={quant}")
            cases[f"decode tp{ranks} quant={quant}"] = partial(checks.compare, ranks, f"--quant={quant}", "--decode")
    cases = {name: case for name, case in cases.items() if args.only in name}
    if not cases:
        parser.error(f"no check's name holds {args.only!r}")

    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        for name, run in {name: pool.submit(case) for name, case in cases.items()}.items():
            error = run.exception()
            failures += error is not None
            if isinstance(error, subprocess.TimeoutExpired):
                error = Failure(f"no result in {args.timeout:.0f} s: {(error.stderr or b'')[-1000:]!r}")
            print(f"{'FAIL' if error else 'ok':<4} {name:<24} {error or run.result()}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
