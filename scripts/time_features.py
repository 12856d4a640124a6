#!/usr/bin/env python3
"""Times what speculation gains and what a JSON schema costs, over HTTP.

    scripts/time_features.py speculation target/release/warpline HuggingFaceTB/SmolLM2-135M-Instruct
    scripts/time_features.py speculation target/release/warpline MODEL --drafter "draft --draft-model SMALLER"
    scripts/time_features.py schema target/release/warpline random:llama-3.1-8b

Flags that this script does not know go to the servers.
"""

import argparse
import json
import shlex
import statistics
import time

from local_server import Json, LocalServer, serve

STORY = (
    "Anna kept the lighthouse on the northern cape for thirty years. Every evening she climbed the two hundred "
    "steps, polished the great lens, and wrote the weather in a book with a green cover. Ships from distant ports "
    "passed in the dark, and their crews never learned her name. One winter a storm tore the roof from the boat "
    "shed and cut the road to the village for nine days. Anna lived on potatoes and tea, and the lamp did not go "
    "out once. When the road opened again, the baker's son brought her a basket of bread and a letter from a "
    "captain, who said that her light had saved forty lives."
)
CODE = '''def summarize(orders, tax_rate):
    """Returns the total, the tax and the largest order."""
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    tax = round(total * tax_rate, 2)
    return {"total": total, "tax": tax, "largest": largest}
'''
# Each is a plain prompt that a small model continues as meant, and a temperature.
PROSE = "The history of the bicycle begins in"
FUNCTION = 'def merge_intervals(intervals):\n    """Merges the overlapping (start, end) pairs of a list."""\n'
TEXTS = {
    "copy": (f"Original:\n{STORY}\n\nExact copy:\nAnna kept", 0.0),
    "edit": (f"{CODE}\n# The same function, with `orders` renamed to `items`:\ndef summarize(items, tax_rate):", 0.0),
    "prose at 0": (PROSE, 0.0),
    "prose at 0.7": (PROSE, 0.7),
    "code at 0": (FUNCTION, 0.0),
    "code at 0.7": (FUNCTION, 0.7),
}
ITEM = {"name": {"type": "string", "maxLength": 24}, "year": {"type": "integer", "minimum": 0, "maximum": 2100}}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": ITEM, "required": list(ITEM), "additionalProperties": False},
}


def time_request(server: LocalServer, path: str, body: Json, runs: int) -> tuple[float, list[Json]]:
    """The median tokens per second, and the choices of the reply."""
    speeds = []
    for _ in range(runs):
        started = time.perf_counter()
        reply = json.loads(server.call(path, {"model": "model", "seed": 1, "ignore_eos": True, **body}))
        speeds.append(reply["usage"]["completion_tokens"] / (time.perf_counter() - started))
    return statistics.median(speeds), reply["choices"]


def time_speculation(command: list[str], runs: int, drafter: list[str]) -> None:
    def measure(server: LocalServer, prompt: str, temperature: float) -> tuple[float, list[Json]]:
        body = {"prompt": prompt, "temperature": temperature, "max_tokens": 128}
        return time_request(server, "/v1/completions", body, runs)

    with serve(command) as server:
        plain = {name: measure(server, *text) for name, text in TEXTS.items()}
    with serve([*command, "--speculate", *drafter]) as server:
        words = ["warpline_steps", "draft_steps", "warpline_draft_tokens", "accepted_draft"]
        for name, text in TEXTS.items():
            before = [server.counter(word) for word in words]
            speed, choices = measure(server, *text)
            steps, drafted, drafts, accepted = (
                (server.counter(word) - old) // runs for word, old in zip(words, before, strict=True)
            )
            plain_speed, plain_choices = plain[name]
            verdict = "the same text" if choices == plain_choices else "another text"
            print(
                f"{name}: {plain_speed:.0f} to {speed:.0f} tokens/s ({speed / plain_speed:.2f} times); {steps} steps, "
                f"{drafted} with drafts, {accepted} of {drafts} drafts right; {verdict}"
            )


def time_schema(command: list[str], runs: int) -> None:
    answer_format = {"type": "json_schema", "json_schema": {"name": "inventions", "schema": SCHEMA}}
    messages = [{"role": "user", "content": "List inventions and their years as JSON."}]
    with serve(command) as server:
        for batch in (1, 32):
            body = {"messages": messages, "n": batch, "temperature": 1, "max_tokens": 256}
            free, bound = (
                time_request(server, "/v1/chat/completions", body | extra, runs)[0]
                for extra in ({}, {"response_format": answer_format})
            )
            print(f"batch {batch}: {free:.0f} tokens/s free, {bound:.0f} under a schema ({bound / free:.2f} times)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("feature", choices=["speculation", "schema"])
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--drafter", type=shlex.split, default="ngram", help="what follows --speculate")
    args, flags = parser.parse_known_args()
    command = [args.binary, "serve", args.model, "--served-model-name", "model", *flags]
    if args.feature == "speculation":
        time_speculation(command, args.runs, args.drafter)
    else:
        time_schema(command, args.runs)


if __name__ == "__main__":
    main()
