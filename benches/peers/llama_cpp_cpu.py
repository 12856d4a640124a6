#!/usr/bin/env python3
"""Compares batch-1 decode on the CPU with llama.cpp at 16 bits: the same weights and threads, in alternating runs.

Both produce 256 tokens after 128 positions. warpline's time includes sampling and detokenizing; llama-bench does
neither. llama.cpp runs in F16 and in BF16, and its faster one counts. Needs gguf, huggingface_hub and torch.

conda-forge's build 9222 uses no AVX. To compare with llama.cpp at its best, give a llama-bench built for this machine.

    micromamba create -y -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
    benches/peers/llama_cpp_cpu.py target/release/warpline /tmp/llama/bin/llama-bench
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import safetensors.torch
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 128


def write_gguf(folder: Path, path: Path, dtype: str) -> None:
    """Writes the checkpoint for llama-bench, which feeds token ids and so needs no tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring values of a head, where transformers pairs its two halves.
            halves = tensor.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target is not None, f"llama.cpp has no tensor like {name}"
        if tensor.dim() == 1:
            writer.add_tensor(target, tensor.float().numpy())
        elif dtype == "f16":
            writer.add_tensor(target, tensor.half().numpy())
        else:
            bits = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_json(*command: object) -> Any:
    run = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(f"error: {command[0]} failed:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("warpline", help="a release build of warpline")
    parser.add_argument("llama_bench", help="llama.cpp's llama-bench")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=256, help="timed tokens of a run (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each (default: %(default)s)")
    args = parser.parse_args()

    folder = Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent
    huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    ours = [args.warpline, "bench", MODEL, "--device", "cpu", "--threads", args.threads, "--workload", "decode_b1"]
    ours += ["--prompt-tokens", PROMPT_TOKENS, "--tokens", args.tokens, "--repeats", 1, "--json"]
    theirs = [args.llama_bench, "--threads", args.threads, "--n-prompt", 0, "--n-depth", PROMPT_TOKENS]
    theirs += ["--n-gen", args.tokens, "--repetitions", 1, "--output", "json"]

    runs: dict[str, list[float]] = {"warpline": [], "f16": [], "bf16": []}
    with tempfile.TemporaryDirectory() as scratch:
        files = {dtype: Path(scratch) / f"{dtype}.gguf" for dtype in ("f16", "bf16")}
        for dtype, path in files.items():
            write_gguf(folder, path, dtype)
        for _ in range(args.repeats):
            report = run_json(*ours)
            runs["warpline"].append(report["results"][0]["value"])
            for dtype, path in files.items():
                (peer,) = run_json(*theirs, "--model", path)
                runs[dtype].append(peer["avg_ts"])
            print(", ".join(f"{name} {speeds[-1]:.1f}" for name, speeds in runs.items()), "tokens/s", file=sys.stderr)

    medians = {name: statistics.median(speeds) for name, speeds in runs.items()}
    summary = {
        "device": report["device"],
        "model": MODEL,
        "threads": args.threads,
        "peer": f"llama.cpp {peer['build_number']} ({peer['build_commit']})",
        "warpline_tokens_s": medians["warpline"],
        "llama_cpp_f16_tokens_s": medians["f16"],
        "llama_cpp_bf16_tokens_s": medians["bf16"],
        "ratio": medians["warpline"] / max(medians["f16"], medians["bf16"]),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
