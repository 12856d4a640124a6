"""Compares warpline with float32 transformers on a seeded two-layer model of a real model's widths.

    python scripts/compare_wide.py target/release/warpline [--shape gemma-4-12b] [WARPLINE FLAGS ...]

It scores batches of 1, 8, 64 and 256 lines as prompts and through the decode path, and one prompt of 2,048 tokens,
so the kernels that the benchmarks time are the ones checked. With --quant the weights are made to lie on that scheme's
grid: quantizing then loses nothing, and the same limit applies. An FP8 KV cache does lose more than the limit on
attention this sharp, and so do FP8 activations: with --quant fp8 the last column gives what transformers itself
loses when it rounds the input of every layer's matrices. Gemma has one sliding layer and one full, and also decodes
past its window. Needs PyTorch and transformers, but no network.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

LIMIT_NATS = 0.1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENIZER = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "tiny" / "llama3" / "tokenizer.json"

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
GEMMA = {
    "model_type": "gemma4_unified_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "vocab_size": 262144,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000000.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    },
}
NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}

# Lines, tokens in each, and whether to run the decode path too.
CASES = [(1, 300, True), (8, 70, True), (64, 35, True), (256, 19, True), (1, 2048, False)]


@dataclass
class Shape:
    """The text model's settings, the cases to score, and the settings of the wrapper that it is published in."""

    config: dict[str, Any]
    cases: list[tuple[int, int, bool]]
    wrapper: dict[str, Any] | None = None


SHAPES = {
    "llama-3.1-8b": Shape(LLAMA, CASES),
    "gemma-4-12b": Shape(
        GEMMA,
        [*CASES, (2, 1300, True)],
        {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified"},
    ),
}


@dataclass
class Expected:
    """What transformers says of a batch."""

    lines: list[list[int]]
    logprobs: torch.Tensor
    argmax: torch.Tensor
    # The mean error of FP8 activations in transformers itself.
    rounding_nats: float | None


def on_grid(shape: torch.Size, deviation: float, quant: str, group: int) -> torch.Tensor:
    """Codes times powers of two. Each scale's codes reach both ends of their range, so rounding finds them again."""
    rows, columns = shape
    if quant == "int4":
        codes = (3 * torch.randn(rows, columns // group, group) + 7.5).round().clamp(0, 15)
        codes[..., 0], codes[..., 1] = 0, 15
        codes -= torch.randint(7, 9, (rows, columns // group, 1))
    else:
        top = 127 if quant == "int8" else 448
        codes = (top / 4 * torch.randn(rows, 1, columns)).clamp(-top, top)
        codes = codes.round() if quant == "int8" else codes.to(torch.float8_e4m3fn).float()
        codes[..., 0], codes[..., 1] = -top, top
    exponents = (torch.log2(deviation / codes.std()) + torch.rand(*codes.shape[:2], 1) - 0.5).round()
    return (codes * torch.exp2(exponents)).reshape(shape)


def seeded(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    """Attention is sharp, and logits spread over a few nats."""
    if "norm" in name:
        return 1 + 0.25 * torch.randn(shape)
    gains = {"embed_tokens": 2.5, "lm_head": 2.5, "q_proj": 1.4, "k_proj": 1.4}
    deviation = float(gains.get(name.split(".")[-2], 1) / shape[1] ** 0.5)
    if quant != "none" and "_proj" in name:
        return on_grid(shape, deviation, quant, group)
    return deviation * torch.randn(shape)


def seeded_gemma(name: str, shape: torch.Size, quant: str, group: int) -> torch.Tensor:
    if name.endswith("layer_scalar"):
        return torch.full(shape, 0.6)
    values = seeded(name, shape, quant, group)
    if name.endswith("k_norm.weight"):
        # Nothing else scales the scores.
        return values * 2 / shape[0] ** 0.5
    if name.endswith("embed_tokens.weight"):
        return values / 2.5
    if name == "model.norm.weight":
        # Without the signs a tied head would always pick the token that it was given.
        return 2.5 * values * torch.randn(shape).sign()
    return values


def round_to_fp8(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    scales = inputs[0].abs().amax(-1, keepdim=True) / 448
    return (inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales


def score(model: torch.nn.Module, tokens: torch.Tensor, fp8_inputs: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability of each token after the first, and the token that was ranked first there."""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if fp8_inputs and name.endswith("_proj"):
                hooks.enter_context(module.register_forward_pre_hook(round_to_fp8))
        logprobs = model(tokens).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(-1, tokens[:, 1:, None])[..., 0].cpu(), logprobs.argmax(-1).cpu()


def prepare(folder: Path, shape: Shape, quant: str, group: int) -> list[Expected]:
    """Writes the checkpoint and scores every case."""
    config = shape.config
    published = {**shape.wrapper, "text_config": config} if shape.wrapper else config
    (folder / "config.json").write_text(json.dumps(published))
    shutil.copyfile(TOKENIZER, folder / "tokenizer.json")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).get_text_config()).float().eval()
    torch.manual_seed(0)
    tensors = {}
    draw = seeded_gemma if config["model_type"].startswith("gemma") else seeded
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        values = draw(name, parameter.shape, quant, group).bfloat16()
        parameter.copy_(values)
        tensors[name.replace("model.", "model.language_model.", 1) if shape.wrapper else name] = values.cpu()
    save_file(tensors, folder / "model.safetensors")

    expected = []
    for batch, length, _ in shape.cases:
        tokens = torch.randint(config["vocab_size"], (batch, length))
        logprobs, argmax = score(model, tokens)
        rounding = float((score(model, tokens, True)[0] - logprobs).abs().mean()) if quant == "fp8" else None
        expected.append(Expected(tokens.tolist(), logprobs, argmax, rounding))
    return expected


def check(label: str, command: list[str], expected: Expected) -> bool:
    """Runs warpline and prints a row of the table."""
    started = time.monotonic()
    lines = "".join(json.dumps({"tokens": line}) + "\n" for line in expected.lines)
    run = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(f"{label} FAILED with status {run.returncode}\n{run.stderr[-2000:]}", flush=True)
        return False
    scored = [json.loads(line) for line in run.stdout.splitlines()]
    logprobs = torch.tensor([[float("nan") if x is None else x for x in line["logprobs"]] for line in scored])
    if logprobs.shape != expected.logprobs.shape:
        print(f"{label} FAILED: scores of shape {list(logprobs.shape)}", flush=True)
        return False
    errors = (logprobs - expected.logprobs).abs()
    same = (torch.tensor([line["argmax"] for line in scored]) == expected.argmax).float().mean()
    # Each line has to pass by itself, or one wrong row of a large batch would vanish in the mean.
    worst_line = errors.mean(-1).max()
    passed = bool(worst_line < LIMIT_NATS)
    rounding = "" if expected.rounding_nats is None else f" (FP8 inputs in transformers: {expected.rounding_nats:.4f})"
    print(
        f"{label} {errors.mean():8.4f} {worst_line:10.4f} {errors.max():8.4f} {same:11.1%} "
        f"{time.monotonic() - started:5.1f}  {'ok' if passed else 'FAILED'}{rounding}",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary; flags not listed here go to its `score`")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b", help="whose widths (default: %(default)s)")
    parser.add_argument("--narrow", action="store_true", help="small widths, to try this script without a GPU")
    parser.add_argument("--device", default=DEVICE, help="warpline's device (default: %(default)s)")
    parser.add_argument("--quant", choices=["none", "int8", "fp8", "int4"], default="none")
    parser.add_argument("--group-size", type=int)
    args, flags = parser.parse_known_args()
    if not shutil.which(args.binary):
        parser.error(f"{args.binary} is not a program")
    flags += ["--device", args.device, "--quant", args.quant]
    if args.group_size:
        flags += ["--group-size", str(args.group_size)]

    shape = SHAPES[args.shape]
    if args.narrow:
        shape = replace(shape, config=shape.config | NARROW)

    with tempfile.TemporaryDirectory() as folder:
        with torch.no_grad(), torch.device(DEVICE):
            expected = prepare(Path(folder), shape, args.quant, args.group_size or 128)
        torch.cuda.empty_cache()
        print(f"error in nats, with {' '.join(flags)}")
        print("path    batch tokens     mean worst line      max same argmax     s")
        passed = True
        for (batch, length, decode), case in zip(shape.cases, expected, strict=True):
            for path in ["prefill", "decode"] if decode else ["prefill"]:
                command = [args.binary, "score", folder, "--json", *flags, *(["--decode"] if path == "decode" else [])]
                passed &= check(f"{path:7} {batch:5} {length:6}", command, case)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
