#!/usr/bin/env python3
"""Compares warpline with float32 transformers on a few seeded layers of a real model's widths.

    python scripts/compare_wide.py target/release/warpline [--shape qwen3.8-27b] [WARPLINE FLAGS ...]

It scores batches of 1, 8, 64 and 256 lines as prompts and through the decode path, and one long prompt, so the kernels
that the benchmarks time are the ones checked. Gemma has one sliding layer and one full, and also decodes past its
window. Dense Qwen has three DeltaNet layers and one full, and reads 4,096 tokens both ways. Every line must be
within the limit, and so must its last 256 tokens ("late"), where an error in a state has grown most.

The two shapes with experts have two layers each, all their experts, and routers that are kept away from ties. gpt-oss's
experts are MXFP4 under any --quant. Qwen's take FP8 activations only in steps as large as --max-num-seqs 2048 makes.

With --quant, transformers gets the weights that the scheme makes, and the same limit applies. An FP8 KV cache loses
more than the limit on attention this sharp, and so do FP8 activations. Where warpline rounds them, so does the
reference (as on one rank), and four more mean errors follow:

    unrounded  warpline against transformers with no such rounding
    rows       what the rounding costs transformers itself, with a scale for each token
    groups     the same with a scale for each 128 of a token's values, if they make whole groups
    floor      the reference against itself, when values pass through bf16 on their way to FP8

A few values that round the other way change how the next matrix's inputs round, so no engine with bf16 activations
comes closer than the floor. These rows therefore fail; in a right engine "mean" is near the floor, and "unrounded" is
near its scheme's cost. Needs PyTorch and transformers, but no network.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from wide_experts import RouterWatch
from wide_models import FP8_BLOCK, FP8_TOP, SHAPES, build, is_quantized

LIMIT_NATS = 0.1
LATE_TOKENS = 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# `score` takes this many tokens in a step, or --max-num-seqs if that is more.
STEP_TOKENS = 256
# Larger steps round their activations. At real widths, all their products reach the 2^30 multiplications that it takes.
MOST_UNROUNDED_TOKENS = 64
# With more for an average expert, and row scales, the inputs of the experts' gate and up are rounded too.
MOST_UNROUNDED_EXPERT_TOKENS = 50
NO_ROUNDING_FLAGS = {"--no-fp8-activations", "--deterministic", "--portable-kernels"}


@dataclass
class Rounding:
    """Which tokens have the inputs of their quantized matrices rounded to e4m3, and how."""

    tokens: torch.Tensor
    expert_tokens: torch.Tensor
    grouped: bool
    through_bf16: bool = False

    def __call__(self, name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        chosen = self.expert_tokens if "expert" in name else self.tokens
        values = inputs[0].bfloat16().float() if self.through_bf16 else inputs[0]
        values = values.unflatten(-1, (-1, FP8_BLOCK if self.grouped else values.shape[-1]))
        scales = values.abs().amax(-1, keepdim=True) / FP8_TOP
        rounded = (values / scales).to(torch.float8_e4m3fn).float() * scales
        return torch.where(chosen.reshape(*inputs[0].shape[:-1], 1), rounded.flatten(-2), inputs[0]), *inputs[1:]


def may_round(name: str) -> bool:
    """The shared expert runs with the routed ones, and no expert's down projection rounds its inputs."""
    return name.endswith(".experts") or (is_quantized(name) and not name.endswith("shared_expert.down_proj"))


@dataclass
class Expected:
    """What transformers says of each token after the first: its log-probability, and the token ranked first there."""

    logprobs: torch.Tensor
    argmax: torch.Tensor
    # Under FP8 activations: the log-probabilities without them, and mean errors within transformers.
    unrounded: torch.Tensor | None = None
    own_errors: dict[str, float] = field(default_factory=dict)


def score(model: torch.nn.Module, tokens: torch.Tensor, rounding: Rounding | None = None) -> Expected:
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if rounding and may_round(name):
                hooks.enter_context(module.register_forward_pre_hook(partial(rounding, name)))
        logprobs = model(tokens[:, :-1], use_cache=False).logits.log_softmax(-1)
    return Expected(logprobs.gather(-1, tokens[:, 1:, None])[..., 0].cpu(), logprobs.argmax(-1).cpu())


def score_rounded(
    model: torch.nn.Module, tokens: torch.Tensor, plain: Expected, step_tokens: int, grouped: bool, expert_share: float
) -> Expected:
    """Rounds activations as warpline does when it takes the tokens in steps of this size.

    An expert that can take FP8 activations gets `expert_share` of a step's tokens.
    """
    count = plain.logprobs.numel()
    step_sizes = (count - torch.arange(count) // step_tokens * step_tokens).clamp(max=step_tokens)
    chosen = step_sizes > MOST_UNROUNDED_TOKENS, step_sizes * expert_share > MOST_UNROUNDED_EXPERT_TOKENS
    if not chosen[0].any():
        return plain
    schemes = {"rows": False} | ({} if model.config.hidden_size % FP8_BLOCK else {"groups": True})
    pairs = {name: (score(model, tokens, Rounding(*chosen, by_group)), plain) for name, by_group in schemes.items()}
    own = pairs["groups" if grouped else "rows"][0]
    pairs["floor"] = score(model, tokens, Rounding(*chosen, grouped, through_bf16=True)), own
    errors = {name: float((one.logprobs - other.logprobs).abs().mean()) for name, (one, other) in pairs.items()}
    return Expected(own.logprobs, own.argmax, plain.logprobs, errors)


def run(command: list[str], lines: list[list[int]]) -> tuple[subprocess.CompletedProcess[str], float]:
    """What warpline says of the lines, and the seconds that it took."""
    started = time.monotonic()
    text = "".join(json.dumps({"tokens": line}) + "\n" for line in lines)
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False), time.monotonic() - started


def check(label: str, expected: Expected, result: subprocess.CompletedProcess[str], seconds: float) -> bool:
    """Prints a row of the table."""
    if result.returncode != 0:
        print(f"{label} FAILED with status {result.returncode}\n{result.stderr[-2000:]}", flush=True)
        return False
    scored = [json.loads(line) for line in result.stdout.splitlines()]
    logprobs = torch.tensor([[float("nan") if x is None else x for x in line["logprobs"]] for line in scored])
    if logprobs.shape != expected.logprobs.shape:
        print(f"{label} FAILED: scores of shape {list(logprobs.shape)}", flush=True)
        return False
    errors = (logprobs - expected.logprobs).abs()
    same = (torch.tensor([line["argmax"] for line in scored]) == expected.argmax).float().mean()
    # Each line has to pass by itself, or one wrong row of a large batch would vanish in the mean.
    worst_line, late = errors.mean(-1).max(), errors[:, -LATE_TOKENS:].mean(-1).max()
    passed = bool(worst_line < LIMIT_NATS and late < LIMIT_NATS)
    more = {} if expected.unrounded is None else {"unrounded": float((logprobs - expected.unrounded).abs().mean())}
    notes = "".join(f"  {name} {nats:.4f}" for name, nats in (more | expected.own_errors).items())
    print(
        f"{label} {errors.mean():8.4f} {worst_line:10.4f} {late:8.4f} {errors.max():8.4f} {same:11.1%} "
        f"{seconds:5.1f}  {'ok' if passed else 'FAILED'}{notes}",
        flush=True,
    )
    return passed


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """The script's own arguments, and the flags of every `score`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary; flags not listed here go to its `score`")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b", help="whose widths (default: %(default)s)")
    parser.add_argument("--narrow", action="store_true", help="small widths, to try this script without a GPU")
    parser.add_argument("--only", type=int, nargs="+", metavar="TOKENS", help="only the cases with lines this long")
    parser.add_argument("--jobs", type=int, help="warpline processes at once (default: one for each 8 GB of the GPU)")
    parser.add_argument("--device", default=DEVICE, help="warpline's device (default: %(default)s)")
    parser.add_argument("--quant", choices=["none", "int8", "fp8", "fp8-block", "int4"], default="none")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--kv-cache-tokens", type=int, default=8192, help="default: %(default)s")
    parser.add_argument("--max-num-seqs", type=int, help="default: the batch; over 256 it enlarges a prompt's steps")
    parser.add_argument("--max-num-batched-tokens", type=int)
    args, flags = parser.parse_known_args()
    if not shutil.which(args.binary):
        parser.error(f"{args.binary} is not a program")
    lengths = [length for _, length, _ in SHAPES[args.shape].cases]
    if set(args.only or []) - set(lengths):
        parser.error(f"--only takes lengths from {lengths}")
    hidden = (SHAPES[args.shape].narrowed() if args.narrow else SHAPES[args.shape]).config["hidden_size"]
    group = {"int4": args.group_size or 128, "fp8-block": FP8_BLOCK}.get(args.quant, 1)
    if hidden % group:
        parser.error(f"--quant {args.quant} needs whole groups here, and {group} does not divide a width of {hidden}")
    if not args.jobs:
        on_gpu = DEVICE == "cuda" and args.device != "cpu"
        args.jobs = max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // 8_000_000_000)) if on_gpu else 1
    for name in ["device", "quant", "group_size", "kv_cache_tokens", "max_num_batched_tokens"]:
        if (value := getattr(args, name)) is not None:
            flags += [f"--{name.replace('_', '-')}", str(value)]
    return args, flags


def rounds_activations(args: argparse.Namespace, flags: list[str]) -> bool:
    on_hopper = DEVICE == "cuda" and args.device != "cpu" and torch.cuda.get_device_capability() == (9, 0)
    return on_hopper and args.quant.startswith("fp8") and not args.narrow and NO_ROUNDING_FLAGS.isdisjoint(flags)


def main() -> int:
    args, flags = parse_arguments()
    shape = SHAPES[args.shape].narrowed() if args.narrow else SHAPES[args.shape]
    rounds, grouped = rounds_activations(args, flags), args.quant == "fp8-block"
    has_fp8_experts = "num_experts" in shape.config and not grouped
    expert_share = shape.config["num_experts_per_tok"] / shape.config["num_experts"] if has_fp8_experts else 0
    # cuDNN would convolve in TF32.
    torch.backends.cudnn.enabled = False

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        with torch.no_grad(), torch.device(DEVICE):
            model = build(Path(folder), shape, args.quant, args.group_size or 128)
            routers = RouterWatch()
            for module in model.modules():
                if type(module).__name__.endswith("Router"):
                    module.register_forward_hook(routers)
            cases = [(torch.randint(shape.config["vocab_size"], size), decode) for *size, decode in shape.cases]
            cases = [(tokens, decode) for tokens, decode in cases if not args.only or tokens.shape[1] in args.only]

            # The longest start first, and all run while transformers does.
            runs = {}
            for index, (tokens, decode) in reversed(list(enumerate(cases))):
                command = [args.binary, "score", folder, "--json", *flags]
                command += ["--max-num-seqs", str(args.max_num_seqs or len(tokens))]
                if rounds and "--no-prefix-cache" not in flags:
                    # A snapshot of a state could end a step early.
                    command.append("--no-prefix-cache")
                if decode:
                    runs[index, "decode"] = pool.submit(run, [*command, "--decode"], tokens.tolist())
                runs[index, "prefill"] = pool.submit(run, command, tokens.tolist())

            rows = []
            for index, (tokens, decode) in enumerate(cases):
                batch, length = tokens.shape
                plain, sequences = score(model, tokens), args.max_num_seqs or batch
                steps = {"prefill": max(STEP_TOKENS, sequences), "decode": min(batch, sequences)}
                for path in ["prefill", "decode"] if decode else ["prefill"]:
                    step = min(steps[path], args.max_num_batched_tokens or steps[path])
                    expected = score_rounded(model, tokens, plain, step, grouped, expert_share) if rounds else plain
                    rows.append((f"{path:7} {batch:5} {length:6}", expected, runs[index, path]))

        has_margin = routers.report()
        print(f"error in nats, with {' '.join(flags)}")
        print("path    batch tokens     mean worst line     late      max same argmax     s")
        verdicts = [check(label, expected, *future.result()) for label, expected, future in rows]
    return 0 if has_margin and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
