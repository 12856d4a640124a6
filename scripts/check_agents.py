#!/usr/bin/env python3
"""Has Codex and Claude Code each finish a round of tool use against warpline, with the settings of docs/agents.md.

    npm install --prefix /tmp/agents @openai/codex @anthropic-ai/claude-code
    scripts/check_agents.py target/debug/warpline --codex /tmp/agents/node_modules/.bin/codex --claude ...

The model is a made-up checkpoint that recites: it thinks and calls the agent's shell in Qwen's XML, and answers once
the command's output is in its prompt. Each agent gets an empty home, and only the server on loopback to talk to.
"""

import argparse
import array
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import local_server

WIDTH = 64
CONTEXT = 1 << 18
NAME = "local"
END = "<|end|>"
ANSWER = "The tool said 42."
# The output of the command is not in its text, so a prompt that has it shows that the tool ran.
COMMAND, OUTPUT = "echo sum=$((6*7))", "sum=42"
CALL = (
    "</think>\n\n<tool_call>\n<function={}>\n<parameter={}>\n" + COMMAND + "\n</parameter>\n</function>\n</tool_call>"
)
# The last byte of a prompt, and the tokens that follow it.
SCRIPTS = {
    "1": ["<think>\nI need a shell.\n", CALL.format("exec_command", "cmd")],
    "2": ["<think>\nI need Bash.\n", CALL.format("Bash", "command")],
    "3": [ANSWER],
}
TEMPLATE = (
    "{# <think> #}{{ tools | tojson }}{% for m in messages %}"
    "{{ raise_exception('late system') if m.role == 'system' and not loop.first else '' }}"
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}{% endfor %}{% endfor %}" + END + "{% endfor %}[assistant]"
    "{% if '" + OUTPUT + "' in messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}3"
    "{% elif 'Bash' in (tools or []) | map(attribute='function.name') %}2{% else %}1{% endif %}"
)
CODEX_CONFIG = """\
model = "{name}"
model_provider = "warpline"
model_context_window = {context}
check_for_update_on_startup = false

[model_providers.warpline]
name = "warpline"
base_url = "{url}/v1"
wire_api = "responses"

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false
"""


def write_checkpoint(folder: Path) -> None:
    """Its one layer is zero, so each token alone decides the next. A short window keeps long prompts cheap."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + at) for at, byte in enumerate(hidden)}
    tokens = [bytes([byte]) for byte in range(256)] + [piece.encode() for all_ in SCRIPTS.values() for piece in all_]
    end, size = len(tokens), len(tokens) + 1
    table, head = array.array("f", [0] * size * WIDTH), array.array("f", [0] * size * WIDTH)
    pairs = [pair for cue, pieces in SCRIPTS.items() for pair in itertools.pairwise([cue, *pieces])]
    columns = {tokens.index(before.encode()): column for column, (before, _) in enumerate(pairs, 1)}
    for token in range(size):
        table[token * WIDTH + columns.get(token, 0)] = 1
    for column, token in enumerate([end] + [tokens.index(after.encode()) for _, after in pairs]):
        head[token * WIDTH + column] = 4

    tensors = {"model.embed_tokens": ([size, WIDTH], table), "lm_head": ([size, WIDTH], head)}
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{norm}"] = ([WIDTH], array.array("f", [1] * WIDTH))
    for matrix in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{matrix}_proj"] = ([WIDTH, WIDTH], array.array("f", [0] * WIDTH * WIDTH))
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)

    config = {
        "model_type": "mistral",
        "vocab_size": size,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "sliding_window": 16,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "eos_token_id": end,
    }
    bytes_stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {"".join(letters[byte] for byte in token): id_ for id_, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [{"id": end, "content": END, "special": True, **flags}],
        "pre_tokenizer": bytes_stage,
        "decoder": bytes_stage,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def codex(program: str, url: str, home: Path) -> tuple[list[str], dict[str, str]]:
    (home / "config.toml").write_text(CODEX_CONFIG.format(name=NAME, context=CONTEXT, url=url))
    return [program, "exec", "--skip-git-repo-check", "What is six times seven?"], {"CODEX_HOME": str(home)}


def claude(program: str, url: str, _: Path) -> tuple[list[str], dict[str, str]]:
    models = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ["OPUS", "SONNET", "HAIKU"]]
    environment = dict.fromkeys(["ANTHROPIC_MODEL", *models], NAME) | {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return [program, "--print", "What is six times seven?", "--allowedTools", "Bash"], environment


def check(warpline: str, agent: str, program: str, folder: Path) -> bool:
    model, home = folder / "model", folder / "home"
    model.mkdir()
    home.mkdir()
    write_checkpoint(model)
    serve = [warpline, "serve", str(model), "--device", "cpu", "--served-model-name", NAME, "--stream-tool-calls"]
    with local_server.serve(serve) as server:
        url = f"http://{local_server.HOST}:{server.port}"
        command, settings = {"codex": codex, "claude": claude}[agent](program, url, home)
        environment = {"PATH": os.environ["PATH"], "HOME": str(home)} | settings
        run = subprocess.run(
            command, env=environment, cwd=home, input="", capture_output=True, text=True, timeout=300, check=False
        )
        log = server.log()
    counts = [(int(all_), int(hit)) for all_, hit in re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", log)]
    # All of the first prompt is cached but for its last page, in which the cue differs.
    is_right = ANSWER in run.stdout and len(counts) == 2 and counts[1][1] >= counts[0][0] - 32
    print(f"{agent}: {'passed' if is_right else 'FAILED'}; prompt tokens and those cached: {counts}")
    if not is_right:
        print(run.stdout, run.stderr, log, sep="\n")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("warpline", help="the binary")
    parser.add_argument("--codex", help="the Codex program")
    parser.add_argument("--claude", help="the Claude Code program")
    args = parser.parse_args()
    results = []
    for agent in ["codex", "claude"]:
        if program := getattr(args, agent):
            with tempfile.TemporaryDirectory() as folder:
                results.append(check(args.warpline, agent, program, Path(folder)))
    if not results:
        parser.error("give --codex, --claude or both")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
