#!/usr/bin/env python3
"""Shows that `--deterministic` makes a request's tokens and log-probabilities independent of its company.

Starts `BINARY serve MODEL --deterministic` twice. The first server has no prefix cache and runs each request of a
pool alone. The second has a small cache and small prefill chunks, and gets random mixes of the pool at once. Every
reply must equal the lone one bit for bit, and the mixes must have caused preemptions and prefix hits.

    scripts/check_determinism.py target/release/warpline HuggingFaceTB/SmolLM2-135M-Instruct --device cuda

Flags that this script does not know go to the servers.
"""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from local_server import Json, LocalServer, serve

POOL_REQUESTS = 48
MOST_IN_A_MIX = 24
COMMON_FLAGS = ["--deterministic", "--served-model-name", "model", "--max-model-len", "512", "--max-num-seqs", "32"]
ALONE_FLAGS = ["--no-prefix-cache", "--kv-cache-tokens", "1024"]
MIXED_FLAGS = ["--kv-cache-tokens", "1024", "--max-num-batched-tokens", "160"]


def make_pool(rng: random.Random) -> list[Json]:
    """Greedy and seeded requests, whose prompts share prefixes of many lengths."""
    stems = [rng.choices(range(256), k=200) for _ in range(4)]
    samplings: list[Json] = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
        {"temperature": 1.2, "min_p": 0.02, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    ]
    return [
        {
            "model": "model",
            "prompt": rng.choice(stems)[: rng.randrange(200)] + rng.choices(range(256), k=rng.randint(1, 80)),
            "max_tokens": rng.randint(1, 32),
            "ignore_eos": True,
            "logprobs": 2,
            "seed": index,
            **samplings[index % len(samplings)],
        }
        for index in range(POOL_REQUESTS)
    ]


def complete(server: LocalServer, request: Json) -> Json:
    """The reply, with its numbers as they were written: different f32 values are written differently."""
    choice: Json = json.loads(server.call("/v1/completions", request), parse_float=str)["choices"][0]
    if len(choice["logprobs"]["token_logprobs"]) != request["max_tokens"]:
        sys.exit(f"a reply lacks log-probabilities: {choice}")
    return choice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--mixes", type=int, default=200)
    args, server_flags = parser.parse_known_args()
    command = [args.binary, "serve", args.model, *COMMON_FLAGS, *server_flags]
    rng = random.Random(0)
    pool = make_pool(rng)

    with serve(command + ALONE_FLAGS) as server:
        alone = [complete(server, request) for request in pool]

    replies = differences = 0
    with serve(command + MIXED_FLAGS) as server, ThreadPoolExecutor(MOST_IN_A_MIX) as clients:
        for mix in range(args.mixes):
            chosen = rng.choices(range(len(pool)), k=rng.randint(2, MOST_IN_A_MIX))
            futures = [clients.submit(complete, server, pool[index]) for index in chosen]
            for index, future in zip(chosen, futures, strict=True):
                replies += 1
                if future.result() != alone[index]:
                    differences += 1
                    if differences == 1:
                        print(f"mix {mix}, request {index}\n  alone: {alone[index]}\n  mixed: {future.result()}")
        preemptions, prefix_hits = server.counter("preemption"), server.counter("prefix")

    print(f"{differences} of {replies} replies in {args.mixes} mixes differ from the request run alone")
    print(f"{preemptions} preemptions, {prefix_hits} prompt tokens from the prefix cache")
    if differences:
        sys.exit(1)
    if not (preemptions and prefix_hits):
        sys.exit("the mixes were too gentle to show much: raise --mixes")


if __name__ == "__main__":
    main()
