#!/usr/bin/env python3
"""Runs `BINARY bench kernels`, then times PyTorch at the same shapes by the same method, and prints both.

The method is the median replay of a CUDA graph that rotates through more random data than L2 holds.
Needs torch and a GPU.

    benches/peers/torch_kernels.py target/release/warpline --filter default
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F

ROTATION_BYTES = 400 << 20
REPLAYS = 5
QUERY_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
INT4_GROUP = 128
LEGEND = """\
cuBLAS     bf16 linear; also the yardstick for int8
scaled_mm  FP8 with row-wise scales and fast accumulation; quantizing the activations is not timed
int4pack   _weight_int4pack_mm in groups of 128
SDPA       default scaled_dot_product_attention on contiguous bf16 K and V; our time includes RoPE and the KV store
speed      PyTorch's time over ours: above 100% we are faster"""

Launch = Callable[[], torch.Tensor]


def normal(*shape: int, deviation: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=deviation)


def rotation(bytes_each: int) -> range:
    return range(math.ceil(ROTATION_BYTES / bytes_each))


def cublas(rows: int, columns: int, tokens: int) -> list[Launch]:
    x = normal(tokens, columns)
    return [functools.partial(F.linear, x, normal(rows, columns, deviation=0.02)) for _ in rotation(2 * rows * columns)]


def scaled_mm(rows: int, columns: int, tokens: int) -> list[Launch]:
    def codes(count: int) -> torch.Tensor:
        return normal(count, columns, deviation=100).clamp_(-448, 448).to(torch.float8_e4m3fn)

    x = codes(tokens)
    scales = torch.full((tokens, 1), 1e-2, device="cuda"), torch.full((1, rows), 2e-4, device="cuda")
    multiply = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
    return [functools.partial(multiply, x, codes(rows).t(), *scales) for _ in rotation(rows * columns)]


def int4pack(rows: int, columns: int, tokens: int) -> list[Launch]:
    x = normal(tokens, columns)

    def launch() -> Launch:
        nibbles = torch.randint(256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
        packed = torch._convert_weight_to_int4pack(nibbles, 8)
        scales_and_zeros = normal(columns // INT4_GROUP, rows, 2, deviation=0.005)
        return functools.partial(torch._weight_int4pack_mm, x, packed, INT4_GROUP, scales_and_zeros)

    return [launch() for _ in rotation(rows * columns // 2)]


def sdpa(sequences: int, tokens: int, context: int) -> list[Launch]:
    query = normal(sequences, QUERY_HEADS, tokens, HEAD_SIZE)
    shape = (sequences, KV_HEADS, context, HEAD_SIZE)
    layers = min(max(len(rotation(4 * math.prod(shape))), 2), 256 if tokens == 1 else 8)
    # PyTorch aligns a causal mask with the first key, which would hide the context from a single query.
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=tokens > 1, enable_gqa=True)
    return [functools.partial(attend, query, normal(*shape), normal(*shape)) for _ in range(layers)]


PEERS: dict[str, tuple[str, Callable[..., list[Launch]]]] = {
    "linear_bf16": ("cuBLAS", cublas),
    "linear_int8": ("cuBLAS", cublas),
    "linear_fp8": ("scaled_mm", scaled_mm),
    "linear_int4": ("int4pack", int4pack),
    "attention_bf16": ("SDPA", sdpa),
    "attention_fp8": ("SDPA", sdpa),
}


def replay_microseconds(launches: list[Launch]) -> float:
    """The time of one launch. Call it on a stream other than the default one, which cannot be captured."""
    launches[0]()  # Libraries make their handles and plans on first use, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for launch in launches:
            launch()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1e3 / len(launches)


@functools.cache
def time_peer(peer: Callable[..., list[Launch]], **shape: int) -> float | None:
    try:
        with torch.inference_mode(), torch.cuda.stream(side_stream()):
            return replay_microseconds(peer(**shape))
    except Exception as error:
        print(f"{peer.__name__} {shape} failed: {str(error).partition(chr(10))[0][:200]}", file=sys.stderr)
        return None


@functools.cache
def side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def table(results: list[dict]) -> str:
    lines = []
    for (kernel, path), group in itertools.groupby(results, lambda result: (result["kernel"], result["path"])):
        names = ("rows", "columns", "tokens") if kernel.startswith("linear") else ("sequences", "tokens", "context")
        lines.append(f"\n{kernel}, {path}, against {PEERS[kernel][0]}; {' x '.join(names)}")
        lines.append(f"{'':<16}{'ours us':>9}{'torch us':>10}{'speed':>7}{'of ceiling':>11}{'TFLOP/s':>8}")
        for result in group:
            shape = "x".join(str(result["shape"][name]) for name in names)
            ours, theirs = result["microseconds"], result["torch_microseconds"]
            versus = f"{theirs:10.1f}{theirs / ours:7.0%}" if theirs else f"{'failed':>17}"
            lines.append(f"{shape:<16}{ours:9.1f}{versus}{result['share_of_ceiling']:11.0%}{result['tflop_s']:8.0f}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="the warpline binary")
    parser.add_argument("--filter", default="", help="only where `KERNEL PATH` contains this, such as `bf16 default`")
    parser.add_argument("--json", action="store_true", help="print our JSON, with torch_microseconds in each result")
    args = parser.parse_args()

    command = [args.binary, "bench", "kernels", "--json", "--filter", args.filter]
    ours = subprocess.run(command, stdout=subprocess.PIPE)
    if ours.returncode:
        sys.exit(ours.returncode)
    report = json.loads(ours.stdout)
    report |= {"device": torch.cuda.get_device_name(), "peer": f"torch {torch.__version__}"}
    for result in report["results"]:
        result["torch_microseconds"] = time_peer(PEERS[result["kernel"]][1], **result["shape"])

    if args.json:
        print(json.dumps(report))
    else:
        print(f"{report['device']}, read ceiling {report['ceiling_gb_s']:.0f} GB/s, {report['peer']}\n{LEGEND}")
        print(table(report["results"]))
    if any(result["torch_microseconds"] is None for result in report["results"]):
        sys.exit("error: some of PyTorch's operations failed, each for the reason above")


if __name__ == "__main__":
    main()
