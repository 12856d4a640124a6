#!/usr/bin/env python3
"""Compares decode and prefill on the CPU with llama.cpp: the same GGUF files and threads, in alternating runs.

Both decode 256 tokens after 128 positions, and read a prompt of 256. warpline's times include sampling and
detokenizing; llama-bench does neither. Give one that was built for this machine: packaged ones may use no AVX at all.

    cmake -S llama.cpp -B build -DGGML_NATIVE=ON && cmake --build build --target llama-bench llama-quantize
    python llama.cpp/convert_hf_to_gguf.py SmolLM2-135M-Instruct --outtype bf16 --outfile bf16.gguf
    build/bin/llama-quantize bf16.gguf q4_k_m.gguf Q4_K_M
    benches/peers/llama_cpp_cpu.py target/release/warpline build/bin/llama-bench bf16.gguf q4_k_m.gguf
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

DEPTH_TOKENS = 128
TOKENS = 256


def run_json(*command: object) -> Any:
    run = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(f"error: {command[0]} failed:\n{run.stderr[-2000:]}")
    return json.loads(run.stdout)


def time_warpline(program: str, file: Path, threads: int) -> list[float]:
    """Tokens/s of decode and of prefill."""
    command = [program, "bench", file, "--device", "cpu", "--threads", threads, "--repeats", 1, "--json"]
    lengths = ["--workload", f"decode_b1,ttft_{TOKENS}", "--prompt-tokens", DEPTH_TOKENS, "--tokens", TOKENS]
    decode, first_token = run_json(*command, *lengths)["results"]
    return [decode["value"], TOKENS / first_token["value"] * 1000]


def time_llama_cpp(program: str, file: Path, threads: int) -> list[float]:
    command = [program, "--model", file, "--threads", threads, "--repetitions", 1, "--output", "json"]
    runs = [["--n-prompt", 0, "--n-depth", DEPTH_TOKENS, "--n-gen", TOKENS], ["--n-prompt", TOKENS, "--n-gen", 0]]
    return [run_json(*command, *lengths)[0]["avg_ts"] for lengths in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("warpline", help="a release build of warpline")
    parser.add_argument("llama_bench", help="llama.cpp's llama-bench")
    parser.add_argument("files", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each, for the median (default: %(default)s)")
    args = parser.parse_args()

    for file in args.files:
        runs = [
            time_warpline(args.warpline, file, args.threads) + time_llama_cpp(args.llama_bench, file, args.threads)
            for _ in range(args.repeats)
        ]
        medians = [statistics.median(figures) for figures in zip(*runs, strict=True)]
        for name, ours, theirs in zip(["decode", "prefill"], medians[:2], medians[2:], strict=True):
            figures = {"warpline_tokens_s": ours, "llama_cpp_tokens_s": theirs, "ratio": ours / theirs}
            rounded = {key: round(value, 2) for key, value in figures.items()}
            print(json.dumps({"file": file.name, "workload": name, "threads": args.threads, **rounded}), flush=True)


if __name__ == "__main__":
    main()
