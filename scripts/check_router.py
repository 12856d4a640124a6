#!/usr/bin/env python3
"""Puts two warplines on loopback behind vllm-router, and kills one under load.

It checks that requests with one prefix keep to one replica and hit its cache, and that none fails when a replica dies.
Needs `pip install vllm-router`. Flags after `--` go to warpline. The exit status is 1 if a check fails.
"""

import argparse
import contextlib
import functools
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from local_server import HOST, Json, LocalServer, serve

PREFIXES = 6
REQUESTS = 48
WORDS = ["river", "stone", "cloud", "apple", "tiger", "music", "green", "house", "light", "paper", "ocean", "night"]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def route(program: str, policy: str, replicas: list[LocalServer]) -> Iterator[LocalServer]:
    port, urls = free_port(), [f"http://{HOST}:{replica.port}" for replica in replicas]
    command = [program, f"--host={HOST}", f"--port={port}", f"--prometheus-port={free_port()}", f"--policy={policy}"]
    command += ["--health-check-interval-secs=2", "--health-failure-threshold=1", "--cb-failure-threshold=1"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--worker-urls", *urls], stdout=log, stderr=log) as process,
    ):
        router, deadline = LocalServer(process, port, Path(log.name).read_text), time.monotonic() + 120
        try:
            while True:
                with contextlib.suppress(OSError):
                    router.call("/health")
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the router did not start:\n{router.notes()}")
                time.sleep(0.2)
            yield router
        finally:
            process.kill()


def ask(router: LocalServer, model: str, topic: str, number: int) -> Json:
    """The usage of a request whose system message depends on `topic` alone."""
    system = " ".join(random.Random(topic).choices(WORDS, k=100))
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"Say {number}."}]
    body = {"model": model, "messages": messages, "max_tokens": 8}
    return dict(json.loads(router.call("/v1/chat/completions", body))["usage"])


def cold_prompts(router: LocalServer, model: str, policy: str) -> int:
    """How many requests had to read their prefix, over rounds that have one for each."""
    usages: list[Json] = []
    for number in range(4):
        topics = [f"{policy} {topic}" for topic in random.Random(number).sample(range(PREFIXES), PREFIXES)]
        with ThreadPoolExecutor(PREFIXES) as clients:
            usages += clients.map(functools.partial(ask, router, model, number=number), topics)
    return sum(usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"] / 2 for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--router", default="vllm-router")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    command = [args.binary, "serve", args.model, *sys.argv[split + 1 :]]

    with serve(command) as first, serve(command) as second:
        replicas = [first, second]
        with route(args.router, "round_robin", replicas) as router:
            blind = cold_prompts(router, args.model, "round_robin")
        with route(args.router, "cache_aware", replicas) as router, ThreadPoolExecutor(8) as clients:
            before = [replica.counter("requests_finished_total") for replica in replicas]
            aware = cold_prompts(router, args.model, "cache_aware")
            served = [r.counter("requests_finished_total") - n for r, n in zip(replicas, before, strict=True)]
            print(f"{PREFIXES} prefixes were read {aware} times under cache_aware, and {blind} under round_robin")
            print(f"under cache_aware the replicas served {served}")

            topics = [f"cache_aware {number % PREFIXES}" for number in range(REQUESTS)]
            answers = [clients.submit(ask, router, args.model, topic, 9 + n) for n, topic in enumerate(topics)]
            next(as_completed(answers))
            victim = replicas[served.index(max(served))]
            while not (cut := victim.counter("requests_running")) and not answers[-1].done():
                time.sleep(0.01)
            victim.process.kill()
            failures = [error for answer in answers if (error := answer.exception())]
            print(f"one was killed with {cut} replies running: {len(failures)} of {REQUESTS} failed", *failures[:1])
    sys.exit(0 if aware == PREFIXES < blind and min(served) > 0 and cut > 0 and not failures else 1)


if __name__ == "__main__":
    main()
