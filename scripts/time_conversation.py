#!/usr/bin/env python3
"""Shows how much of a growing chat is computed again at each turn, and times the first token.

    scripts/time_conversation.py target/release/warpline random:qwen3-4b

The template is of Qwen's kind: a reply starts inside <think>, and past replies lose their reasoning, so each prompt
parts from the last one just before that one's end. The model writes the reasoning, and the script the answers.
"excess" counts the tokens that were computed although the last prompt began with them too: all but the new tokens and
the rewritten reply. The script fails if it reaches two pages. A second server runs with --no-prefix-cache.

Flags that this script does not know go to the servers.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from local_server import Json, LocalServer, serve

LIMIT_TOKENS = 32
REASONING_TOKENS = 20
# Room in the context for the reasoning, and for a prompt that comes out a little longer than planned.
SPARE_TOKENS = 128
TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
{%- endif %}
"""
WORDS = "the a of and to in river stone lamp winter road letter ship bread green slow keeps finds under over".split()


@dataclass
class Reply:
    prompt_tokens: int
    cached_tokens: int
    first_token_ms: float
    reasoning: str


@dataclass
class Turn:
    messages: list[Json]
    # How many tokens this prompt and the last one begin with.
    shared_tokens: int
    reply: Reply


def tokenize(server: LocalServer, **body: object) -> list[int]:
    tokens: list[int] = json.loads(server.call("/tokenize", {"model": "model", **body}))["tokens"]
    return tokens


def ask(server: LocalServer, messages: list[Json], max_tokens: int) -> Reply:
    # Half a character or a space would be held back, so even random weights are made to write letters.
    letters = tokenize(server, prompt="thinking", add_special_tokens=False)
    body = {
        "model": "model",
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "logit_bias": dict.fromkeys(letters, 100),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, pieces, usage = time.perf_counter(), [], None
    with server.open("/v1/chat/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                usage = chunk.get("usage") or usage
                if text := "".join(choice["delta"].get("reasoning_content") or "" for choice in chunk["choices"]):
                    pieces.append((1000 * (time.perf_counter() - started), text))
    if not (pieces and usage):
        raise RuntimeError("a reply lacks its reasoning or its usage")
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(usage["prompt_tokens"], cached_tokens, pieces[0][0], "".join(text for _, text in pieces))


def warm_up(server: LocalServer) -> None:
    ask(server, [{"role": "system", "content": "Warm up. " * 8}, {"role": "user", "content": "Hello"}], 2)


def converse(server: LocalServer, turns: int, last_tokens: int) -> list[Turn]:
    """A chat whose prompts grow evenly to about `last_tokens`. A fifth of each turn is the answer."""
    rng = random.Random(0)
    tokens_a_word = len(tokenize(server, prompt=" ".join(WORDS * 10))) / (10 * len(WORDS))

    def prose(tokens: float) -> str:
        words = [WORDS[index % len(WORDS)] for index in range(max(1, round(tokens / tokens_a_word)))]
        return " ".join(rng.sample(words, len(words)))

    done: list[Turn] = []
    history: list[Json] = []
    last_prompt: list[int] = []
    for number in range(1, turns + 1):
        bare_tokens = len(tokenize(server, messages=[*history, {"role": "user", "content": ""}]))
        messages = [*history, {"role": "user", "content": prose(last_tokens * number / turns - bare_tokens)}]
        prompt = tokenize(server, messages=messages)
        pairs = enumerate(zip(last_prompt, prompt, strict=False))
        shared_tokens = next((index for index, (old, new) in pairs if old != new), len(last_prompt))
        reply = ask(server, messages, REASONING_TOKENS)
        done.append(Turn(messages, shared_tokens, reply))
        answer = {"role": "assistant", "reasoning_content": reply.reasoning, "content": prose(last_tokens / turns / 5)}
        history, last_prompt = [*messages, answer], prompt
    return done


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--turns", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=20000, help="of the last prompt (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="time only the last turn without the prefix cache")
    args, flags = parser.parse_known_args()
    if args.turns < 2 or args.tokens < 128 * args.turns:
        parser.error("a chat needs 2 turns or more, and 128 tokens or more for each")

    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder) / "template.jinja"
        template.write_text(TEMPLATE)
        command = [args.binary, "serve", args.model, "--served-model-name=model", f"--chat-template={template}", *flags]
        if not any(flag.startswith("--max-model-len") for flag in flags):
            command.append(f"--max-model-len={args.tokens + SPARE_TOKENS}")
        with serve(command) as server:
            warm_up(server)
            turns = converse(server, args.turns, args.tokens)
        with serve([*command, "--no-prefix-cache"]) as server:
            warm_up(server)
            uncached = [
                None if args.quick and turn is not turns[-1] else ask(server, turn.messages, 1) for turn in turns
            ]

    print("                  tokens                  first token, ms")
    print("turn  prompt  cached  new+reply  excess  with cache  without")
    excesses = [max(0, turn.shared_tokens - turn.reply.cached_tokens) for turn in turns]
    for number, (turn, excess, cold) in enumerate(zip(turns, excesses, uncached, strict=True), 1):
        reply, without = turn.reply, f"{cold.first_token_ms:8.1f}" if cold else ""
        print(
            f"{number:4} {reply.prompt_tokens:7} {reply.cached_tokens:7} {reply.prompt_tokens - turn.shared_tokens:10} "
            f"{excess:7} {reply.first_token_ms:11.1f} {without}"
        )
    if max(excesses) >= LIMIT_TOKENS:
        sys.exit(f"a turn computed {max(excesses)} tokens again; fewer than {LIMIT_TOKENS} are allowed")


if __name__ == "__main__":
    main()
