#!/usr/bin/env python3
"""Compares `warpline score` with the golden files, on a machine that has the binary but no cargo.

Every tiny checkpoint is scored with and without --decode, and one with longrope also within its original length.
Flags that this script does not know go to the binary:

    scripts/check_golden.py target/release/warpline --real HuggingFaceTB/SmolLM2-135M-Instruct --device cuda
    scripts/check_golden.py target/release/warpline --device cuda --ranks 1,2 --card 0
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
# transformers in bf16 is about half this far from itself in float32.
MAX_MEAN_ERROR_NATS = 0.1
# Scoring runs side by side on one card, so no run may take the card's whole memory for its cache.
SMALL_CACHE = ["--kv-cache-tokens", "16384"]


def check(command: list[str], golden: Path, timeout: float) -> tuple[bool, str]:
    """Whether the command scores the golden file's tokens as the file does, and the figures or the fault."""
    expected = [json.loads(line) for line in golden.read_text(encoding="utf-8").splitlines()]
    lines = "".join(json.dumps({"tokens": line["tokens"]}) + "\n" for line in expected)
    try:
        run = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return False, f"no result in {timeout:.0f} s"
    if run.returncode != 0:
        return False, f"exit status {run.returncode}: {run.stderr.strip()[-600:]}"
    scored = [json.loads(line) for line in run.stdout.splitlines()]
    if [len(line["logprobs"]) for line in scored] != [len(line["logprobs"]) for line in expected]:
        return False, "the wrong number of scores"

    def column(rows: list[dict], name: str) -> list:
        return [value for row in rows for value in row[name]]

    if None in column(scored, "logprobs"):
        return False, "a log-probability is not finite"
    errors = [abs(a - b) for a, b in zip(column(scored, "logprobs"), column(expected, "logprobs"), strict=True)]
    agreed = sum(a == b for a, b in zip(column(scored, "argmax"), column(expected, "argmax"), strict=True))
    mean = sum(errors) / len(errors)
    return mean < MAX_MEAN_ERROR_NATS, f"mean error {mean:.4f}, max {max(errors):.3f}, argmax {agreed}/{len(errors)}"


def tiny_goldens(folder: Path) -> list[tuple[str, str, Path, list[str]]]:
    """For each golden file of a tiny checkpoint: a label, the model, the file and the flags that it needs."""
    model = min(folder.glob("*.gguf"), default=folder)
    goldens: list[tuple[str, str, Path, list[str]]] = [(folder.name, str(model), folder / "golden.jsonl", [])]
    if (short := folder / "golden-short.jsonl").exists():
        original = json.loads((folder / "config.json").read_bytes())["original_max_position_embeddings"]
        goldens.append((f"{folder.name} short", str(folder), short, ["--max-model-len", str(original)]))
    return goldens


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def split_flags(ranks: int, card: int | None) -> list[str]:
    return ["--tp", str(ranks)] if card is None else ["--devices", ",".join([str(card)] * ranks)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="the warpline binary")
    parser.add_argument("--real", metavar="MODEL", help="also check SmolLM2-135M-Instruct: its id or its folder")
    parser.add_argument("--only", metavar="NAMES", help="check only these tiny checkpoints, with commas between")
    parser.add_argument("--ranks", type=counts, metavar="COUNTS", help="check on each of these numbers, such as 1,2")
    parser.add_argument("--card", type=int, metavar="ORDINAL", help="with --ranks, the one GPU that they all share")
    parser.add_argument("--jobs", type=int, default=8, help="runs at a time (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a run (default: %(default)s)")
    args, flags = parser.parse_known_args()

    folders = sorted(golden.parent for golden in FIXTURES.glob("*/*/golden.jsonl"))
    names = [folder.name for folder in folders]
    chosen = names if args.only is None else [name for name in args.only.split(",") if name]
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"there is no {', '.join(unknown)}; the tiny checkpoints are {', '.join(names)}")
    if args.card is not None and not args.ranks:
        parser.error("--card needs --ranks")
    models = [model for folder in folders if folder.name in chosen for model in tiny_goldens(folder)]
    if args.real:
        models.insert(0, ("smollm2-135m", args.real, FIXTURES / "smollm2-135m.jsonl", []))
    if not models:
        parser.error(f"nothing to check; the tiny checkpoints are {', '.join(names)}")
    if not any(flag.startswith(SMALL_CACHE[0]) for flag in flags):
        flags += SMALL_CACHE

    splits = [split_flags(ranks, args.card) for ranks in args.ranks] if args.ranks else [[]]
    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            " ".join([name, *split, *path]): pool.submit(
                check, [args.binary, "score", model, "--json", *needs, *split, *path, *flags], golden, args.timeout
            )
            for name, model, golden, needs in models
            for split in splits
            for path in ([], ["--decode"])
        }
        for name, run in runs.items():
            passed, detail = run.result()
            failures += not passed
            print(f"{'ok' if passed else 'FAIL':<4} {name:<40} {detail}", flush=True)
    print(f"{len(runs) - failures} of {len(runs)} passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
