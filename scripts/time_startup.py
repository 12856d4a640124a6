#!/usr/bin/env python3
"""Times the start of `warpline serve` on a 16 GB checkpoint in the page cache, with a cold and a warm kernel cache.

The checkpoint has Llama-3.1-8B's shape and random bf16 weights. It is written to FOLDER unless it is there already.
Flags that this script does not know go to the server:

    scripts/time_startup.py target/release/warpline /tmp/wide-8b --device cuda
"""

import argparse
import json
import math
import os
import random
import re
import shutil
import struct
import tempfile
import time
from pathlib import Path

from local_server import serve

TOKENIZER = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tiny" / "llama"
LAYERS, HIDDEN, INNER, KV_WIDTH, VOCABULARY = 32, 4096, 14336, 1024, 128256
BF16_ONE = b"\x80\x3f"


def shapes() -> dict[str, list[int]]:
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [KV_WIDTH, HIDDEN],
        "self_attn.v_proj": [KV_WIDTH, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate_proj": [INNER, HIDDEN],
        "mlp.up_proj": [INNER, HIDDEN],
        "mlp.down_proj": [HIDDEN, INNER],
    }
    tensors = {"model.embed_tokens": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN], "lm_head": [VOCABULARY, HIDDEN]}
    tensors |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in tensors.items()}


def write_checkpoint(folder: Path, tokenizer: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 16384,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)

    header, offset = {}, 0
    for name, shape in shapes().items():
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    # Keeping a value's sign and setting the rest of its high byte leaves it between 1/128 and 1/32 in size.
    block = bytearray(random.Random(0).randbytes(2 * 16_000_057))
    block[1::2] = block[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for shape in shapes().values():
            size, values = 2 * math.prod(shape), memoryview(BF16_ONE * HIDDEN if len(shape) == 1 else block)
            for start in range(0, size, len(values)):
                file.write(values[: size - start])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, default=TOKENIZER, help="a folder with the tokenizer's two files")
    args, flags = parser.parse_known_args()
    weights = args.folder / "model.safetensors"
    if not weights.exists():
        write_checkpoint(args.folder, args.tokenizer)
    print(f"checkpoint: {weights.stat().st_size / 1e9:.2f} GB")

    with tempfile.TemporaryDirectory() as cache:
        os.environ["WARPLINE_CACHE"] = cache
        for state in ("cold", "warm"):
            started = time.monotonic()
            with serve([args.binary, "serve", str(args.folder), *flags]) as server:
                server.call("/health")
                seconds = time.monotonic() - started
                peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
                memory = f", peak host memory {int(peak_kib[0]) / 2**20:.2f} GiB" if peak_kib else ""
                print(f"{state} kernel cache: ready in {seconds:.1f} s{memory}")


if __name__ == "__main__":
    main()
