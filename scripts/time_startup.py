#!/usr/bin/env python3
"""Times the start of `warpline serve` on a checkpoint in the page cache, with a cold and a warm kernel cache.

The checkpoint has random weights: Llama-3.1-8B's 16 GB of bf16, or Qwen3.6-35B-A3B's 36 GB of FP8 in blocks, with a
tensor for each expert's matrix as it is published. It is written to FOLDER unless it is there already.
A FOLDER whose name ends in .gguf is a file instead, and what is written to it is Llama-3.1-8B as Q4_K_M.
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
from collections.abc import Iterator
from pathlib import Path

import random_gguf
from local_server import Json, serve

TOKENIZER = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tiny" / "llama"
BF16_ONE = b"\x80\x3f"
BLOCK = 128
LLAMA: Json = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
}
QWEN: Json = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
    "max_position_embeddings": 16384,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
}
CONFIGS = {"llama-3.1-8b": LLAMA, "qwen3.6-35b-a3b": QWEN}

Shapes = dict[str, list[int]]


def mlp(name: str, hidden: int, inner: int) -> Shapes:
    parts = {"gate": [inner, hidden], "up": [inner, hidden], "down": [hidden, inner]}
    return {f"{name}.{part}_proj.weight": shape for part, shape in parts.items()}


def attention(hidden: int, heights: list[int], inner: int) -> Shapes:
    shapes = {f"self_attn.{part}_proj.weight": [height, hidden] for part, height in zip("qkv", heights, strict=True)}
    return shapes | {"self_attn.o_proj.weight": [hidden, inner]}


def qwen_layer(index: int) -> Shapes:
    layer = {"mlp.gate.weight": [256, 2048], "mlp.shared_expert_gate.weight": [1, 2048]}
    for expert in ["shared_expert", *(f"experts.{number}" for number in range(256))]:
        layer |= mlp(f"mlp.{expert}", 2048, 512)
    if index % 4 == 3:
        norms = {f"self_attn.{part}_norm.weight": [256] for part in "qk"}
        return layer | norms | attention(2048, [8192, 512, 512], 4096)
    delta = {
        f"in_proj_{part}.weight": [rows, 2048] for part, rows in {"qkv": 8192, "z": 4096, "a": 32, "b": 32}.items()
    }
    delta |= {"out_proj.weight": [2048, 4096], "conv1d.weight": [8192, 1, 4], "norm.weight": [128]}
    delta |= {"A_log": [32], "dt_bias": [32]}
    return layer | {f"linear_attn.{name}": shape for name, shape in delta.items()}


def tensors(config: Json) -> Iterator[tuple[str, str, list[int]]]:
    """Each tensor's name, type and shape."""
    hidden = config["hidden_size"]
    yield from (
        (f"{name}.weight", "BF16", [config["vocab_size"], hidden]) for name in ("model.embed_tokens", "lm_head")
    )
    yield "model.norm.weight", "BF16", [hidden]
    for index in range(config["num_hidden_layers"]):
        layer = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
        if config is QWEN:
            layer |= qwen_layer(index)
        else:
            layer |= attention(hidden, [hidden, 1024, 1024], hidden) | mlp("mlp", hidden, config["intermediate_size"])
        for name, shape in layer.items():
            is_fp8 = config is QWEN and "proj" in name and shape[0] >= BLOCK
            yield f"model.layers.{index}.{name}", "F8_E4M3" if is_fp8 else "BF16", shape
            if is_fp8:
                yield f"model.layers.{index}.{name}_scale_inv", "BF16", [size // BLOCK for size in shape]


def write_checkpoint(folder: Path, config: Json, tokenizer: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)

    # Keeping a value's sign and setting the rest of its high byte leaves it between 1/128 and 1/32 in size.
    noise = random.Random(0).randbytes(2 * 16_000_057)
    small = bytearray(noise)
    small[1::2] = small[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    sources = {"BF16": bytes(small), "F8_E4M3": noise.translate(bytes(byte & 0xBF for byte in range(256)))}
    header, contents, offset = {}, [], 0
    for name, dtype, shape in tensors(config):
        size = math.prod(shape) * (2 if dtype == "BF16" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        contents.append((size, memoryview(BF16_ONE * shape[0] if len(shape) == 1 else sources[dtype])))
        offset += size
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for size, values in contents:
            for start in range(0, size, len(values)):
                file.write(values[: size - start])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=CONFIGS, default="llama-3.1-8b", help="default: %(default)s")
    parser.add_argument("--tokenizer", type=Path, default=TOKENIZER, help="a folder with the tokenizer's two files")
    args, flags = parser.parse_known_args()
    is_gguf = args.folder.suffix == ".gguf"
    weights = args.folder if is_gguf else args.folder / "model.safetensors"
    if not weights.exists() and is_gguf:
        random_gguf.write(weights)
    elif not weights.exists():
        write_checkpoint(args.folder, CONFIGS[args.shape], args.tokenizer)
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
