#!/usr/bin/env python3
"""Checks real GGUF files against llama.cpp and transformers. It needs torch, transformers and llama.cpp:

    LLAMA_CPP=SOURCE LLAMA_CPP_BIN=SOURCE/build/bin scripts/check_gguf.py target/release/warpline --device cpu

SmolLM2-135M-Instruct is converted and quantized; each file must score as its dequantized weights do, and answer a
question. Its tokenizer, and the real vocabularies in llama.cpp's source, must give llama-tokenize's ids.
Flags that this script does not know go to the binary.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from check_golden import FIXTURES, SMALL_CACHE, check
from huggingface_hub import snapshot_download
from local_server import serve
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).parent / "fixtures"))
import llama_tools  # noqa: E402
from records import golden, write_lines  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The source has no vocabulary of gpt-oss or Mistral, so their pre-tokenizers get Llama 3's.
VOCABULARIES = "llama-bpe llama-spm phi-3 qwen2 qwen35 gemma-4 gpt-2 llama-bpe:gpt-4o llama-bpe:tekken llama-bpe:dbrx"


def with_weights(vocabulary: Path, pre: str, target: Path) -> None:
    """Writes the least model that has this vocabulary."""
    gguf = llama_tools.module("gguf")
    fields, writer = gguf.GGUFReader(vocabulary).fields, gguf.GGUFWriter(target, "llama")
    for key, field in fields.items():
        if key.startswith("tokenizer.") or key == "general.name":
            value = pre if pre and key == "tokenizer.ggml.pre" else field.contents()
            writer.add_key_value(key, value, *field.types)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 64, "feed_forward_length": 64}
    for key, size in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor("token_embd.weight", np.zeros((len(fields["tokenizer.ggml.tokens"].data), 64), np.float16))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(64, np.float32))
    for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split():
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((64, 64), np.float16))
    llama_tools.finish(writer)


def check_tokens(warpline: list[str], file: Path) -> tuple[bool, str]:
    cases = (llama_tools.source() / "models/ggml-vocab-llama-bpe.gguf.inp").read_text(encoding="utf-8")
    code = (Path(__file__).parents[1] / "models/src/text/scored.rs").read_text(encoding="utf-8")
    tags = "<s> a<|im_start|>user\n b<|end|>\n c<|eot_id|><think>\n<|turn>model\n\n<bos>"
    texts = [json.loads((FIXTURES / "varied-text.json").read_bytes()), cases, code, tags, "\n" * 45 + " " * 70]
    count = 0
    with serve([warpline[0], "serve", str(file), *warpline[1:]]) as server:
        for text in texts:
            ours = json.loads(server.call("/tokenize", {"prompt": text}))["tokens"]
            if ours != (theirs := llama_tools.tokenize(file, text)):
                at = next(at for at, (a, b) in enumerate(zip([*ours, None], [*theirs, None], strict=False)) if a != b)
                return False, f"at token {at} of {text[:20]!r}: {ours[at : at + 6]}, not {theirs[at : at + 6]}"
            count += len(ours)
    return True, f"{count} ids"


def check_scores(warpline: list[str], folder: Path, file: Path) -> tuple[bool, str]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict(llama_tools.dequantized(folder, [file]), strict=False)
    lines = [json.loads(line)["tokens"] for line in (FIXTURES / "smollm2-135m.jsonl").read_text().splitlines()]
    write_lines(file.with_suffix(".jsonl"), [golden(model, tokens) for tokens in lines])
    return check([warpline[0], "score", str(file), "--json", *warpline[1:]], file.with_suffix(".jsonl"), 300)


def check_chat(warpline: list[str], file: Path) -> tuple[bool, str]:
    question = ["--prompt=What is the capital of France?", "--temperature=0", "--max-tokens=40"]
    run = subprocess.run([warpline[0], "run", str(file), *question, *warpline[1:]], capture_output=True, text=True)
    return "Paris" in run.stdout, (run.stdout or run.stderr).strip()[-200:]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary")
    parser.add_argument("--types", default="Q8_0 Q4_K_M IQ4_XS", help="(default: %(default)s)")
    parser.add_argument("--vocabularies", default=VOCABULARIES, help="(default: %(default)s)")
    args, flags = parser.parse_known_args()
    warpline, outcomes = [args.binary, *flags, *SMALL_CACHE], []

    def report(name: str, outcome: tuple[bool, str]) -> None:
        outcomes.append(outcome[0])
        print(f"{'ok' if outcome[0] else 'FAIL':<4} {name:<24} {outcome[1]}", flush=True)

    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        whole, file = Path(scratch, "f32.gguf"), Path(scratch, "model.gguf")
        for name in args.vocabularies.split():
            vocabulary, _, pre = name.partition(":")
            with_weights(llama_tools.source() / f"models/ggml-vocab-{vocabulary}.gguf", pre, file)
            report(name, check_tokens(warpline, file))
        for kind in args.types.split():
            if not whole.exists():
                folder = Path(
                    snapshot_download(MODEL, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"])
                )
                llama_tools.convert(folder, whole)
            llama_tools.run("llama-quantize", whole, file, kind)
            report(f"{kind} tokens", check_tokens(warpline, file))
            report(f"{kind} scores", check_scores(warpline, folder, file))
            report(f"{kind} chat", check_chat(warpline, file))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
