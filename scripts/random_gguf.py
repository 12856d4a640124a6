#!/usr/bin/env python3
"""Writes a GGUF file of Llama-3.1-8B's shape with random blocks, to time. It needs no package.

Each tensor has the type that llama-quantize gives it, and the vocabulary is as large as Llama 3's.

    scripts/random_gguf.py /tmp/8b.gguf --type Q4_K_M
"""

import argparse
import itertools
import math
import random
import struct
from collections.abc import Iterator
from pathlib import Path

HIDDEN, INNER, KEYS, VOCABULARY, LAYERS = 4096, 14336, 1024, 128256, 32
# ggml's number, a block's weights and bytes, the place of each f16 scale with its size, and the deviation they give.
BLOCKS = {
    "Q4_0": (2, 32, 18, {0: 1.0}, 4.6),
    "Q8_0": (8, 32, 34, {0: 1.0}, 74),
    "Q4_K": (12, 256, 144, {0: 1.0, 2: 7.5}, 260),
    "Q5_K": (13, 256, 176, {0: 1.0, 2: 15.5}, 530),
    "Q6_K": (14, 256, 210, {208: 1.0}, 1370),
}
FILE_TYPES = {"Q4_0": 2, "Q8_0": 7, "Q4_K_M": 15, "Q5_K_M": 17, "Q6_K": 18}
# A tensor repeats after this many blocks.
PERIOD = 65521

Value = int | float | str | list[int] | list[str]


def encoded(value: Value) -> tuple[int, bytes]:
    """The value's type and bytes."""
    if isinstance(value, list):
        kind = 5 if isinstance(value[0], int) else 8
        return 9, struct.pack("<IQ", kind, len(value)) + b"".join(encoded(item)[1] for item in value)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    return (4, struct.pack("<I", value)) if isinstance(value, int) else (6, struct.pack("<f", value))


def keys(file_type: str, layers: int) -> dict[str, Value]:
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = [chr(code) for code in [*printable, *range(0x100, 0x200 - len(printable))]]
    pairs = list(itertools.product(alphabet, alphabet))
    longer = ((a + b, c) for (a, b), c in itertools.product(pairs, alphabet))
    merges = list(itertools.islice(itertools.chain(pairs, longer), VOCABULARY - 258))
    return {
        "general.architecture": "llama",
        "general.file_type": FILE_TYPES[file_type],
        "llama.block_count": layers,
        "llama.context_length": 16384,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": INNER,
        "llama.attention.head_count": 32,
        "llama.attention.head_count_kv": 8,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 5e5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": [*alphabet, *map("".join, merges), "<|begin_of_text|>", "<|eot_id|>"],
        "tokenizer.ggml.token_type": [1] * (VOCABULARY - 2) + [3, 3],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": VOCABULARY - 2,
        "tokenizer.ggml.eos_token_id": VOCABULARY - 1,
        "tokenizer.chat_template": "{% for message in messages %}{{ message.content }}<|eot_id|>{% endfor %}",
    }


def tensors(file_type: str, layers: int) -> Iterator[tuple[str, str, list[int]]]:
    """Each tensor's name, type and shape, with the inputs first."""
    usual = file_type.removesuffix("_M")
    yield "token_embd", usual, [HIDDEN, VOCABULARY]
    yield "output", usual if usual == "Q8_0" else "Q6_K", [HIDDEN, VOCABULARY]
    yield "output_norm", "F32", [HIDDEN]
    for layer in range(layers):
        is_finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        finer = "Q6_K" if is_finer and usual != file_type else usual
        yield from ((f"blk.{layer}.{name}_norm", "F32", [HIDDEN]) for name in ["attn", "ffn"])
        for name, rows in {
            "attn_q": HIDDEN,
            "attn_k": KEYS,
            "attn_output": HIDDEN,
            "ffn_gate": INNER,
            "ffn_up": INNER,
        }.items():
            yield f"blk.{layer}.{name}", usual, [HIDDEN, rows]
        yield f"blk.{layer}.attn_v", finer, [HIDDEN, KEYS]
        yield f"blk.{layer}.ffn_down", finer, [INNER, HIDDEN]


def noise(kind: str) -> bytes:
    """Blocks whose weights keep a normed input at about its size."""
    _, _, size, scales, deviation = BLOCKS[kind]
    draw = random.Random(kind)
    blocks = bytearray(draw.randbytes(PERIOD * size))
    for start in range(0, len(blocks), size):
        unit = draw.choice([-1, 1]) / (deviation * math.sqrt(HIDDEN))
        for place, scale in scales.items():
            struct.pack_into("<e", blocks, start + place, scale * unit)
    return bytes(blocks)


def write(path: Path, file_type: str = "Q4_K_M", layers: int = LAYERS) -> None:
    listed, named = list(tensors(file_type, layers)), keys(file_type, layers)
    header = [b"GGUF", struct.pack("<IQQ", 3, len(listed), len(named))]
    for key, value in named.items():
        kind, data = encoded(value)
        header += [encoded(key)[1], struct.pack("<I", kind), data]
    sizes: list[int] = []
    for name, block, shape in listed:
        number, weights, size = BLOCKS[block][:3] if block in BLOCKS else (0, 1, 4)
        header += [
            encoded(f"{name}.weight")[1],
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, sum(sizes)),
        ]
        sizes.append(math.prod(shape) // weights * size)

    sources = {block: noise(block) for block in {block for _, block, _ in listed} & set(BLOCKS)}
    with path.open("wb") as file:
        file.write(b"".join(header))
        file.write(bytes(-file.tell() % 32))
        for (_, block, _), size in zip(listed, sizes, strict=True):
            values = memoryview(sources.get(block, struct.pack("<f", 1) * HIDDEN))
            for start in range(0, size, len(values)):
                file.write(values[: size - start])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--type", choices=FILE_TYPES, default="Q4_K_M", help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=LAYERS, help="default: %(default)s")
    args = parser.parse_args()
    write(args.file, args.type, args.layers)
