#!/usr/bin/env python3
"""Projects batch-1 decode over 2, 4 and 8 GPUs from one, and prints a Markdown table.

A projected step is the measured time of rank 0's shard plus a modelled time for each collective. Flags that this
script does not know go to `warpline bench`:

    scripts/project_tp.py target/release/warpline --quant int4
"""

import argparse
import json
import subprocess
import sys

LAYERS = {"random:llama-3.1-8b": 32, "random:llama-3.1-70b": 80}
# By ranks, from NCCL's cost model for a small message over NVLink.
COLLECTIVE_US = {2: 8, 4: 10, 8: 15}
BENCH = ["--shard-alone", "--workload=decode_b1", "--tokens=64", "--max-num-seqs=1", "--max-model-len=512", "--json"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary")
    parser.add_argument("--model", nargs=2, metavar=("MODEL", "LAYERS"), help="instead of Llama-3.1-8B and 70B")
    args, flags = parser.parse_known_args()

    failed = False
    print("| Model | Ranks | Shard, measured | Collectives, modelled | Tokens/s, projected |")
    print("| --- | --- | --- | --- | --- |")
    for model, layers in [args.model] if args.model else LAYERS.items():
        for ranks, each_us in COLLECTIVE_US.items():
            command = [args.binary, "bench", model, f"--tp={ranks}", *BENCH, *flags]
            run = subprocess.run(command, capture_output=True, text=True)
            if run.returncode != 0:
                print(f"{model} on {ranks} ranks failed: {run.stderr[-500:]}", file=sys.stderr)
                failed = True
                continue
            shard_us = json.loads(run.stdout)["results"][0]["step_us"]
            # Two all-reduces a layer, one after the embedding, and the gather of the logits.
            collectives_us = (2 * int(layers) + 2) * each_us
            speed = 1e6 / (shard_us + collectives_us)
            print(f"| {model} | {ranks} | {shard_us:.0f} µs | {collectives_us} µs | {speed:.0f} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
