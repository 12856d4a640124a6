#!/usr/bin/env python3
"""Measures warpline's figures in the manual's tables of speed again, and rewrites them in place.

A row names its run as SHAPE [QUANT] [FLAGS], and each cell that is not empty is measured. Peers' figures stay, and the
better of the two is set in bold. A page is saved after each row. Flags after `--` go to `warpline bench`.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
FIRST_TOKEN = "First token"
WORKLOADS = {"Long": "decode_b1_long", FIRST_TOKEN: "ttft_2048", "Throughput": "throughput"}
PROJECTED_TOKENS_PER_ROUND = 2.8
# The columns that follow from `decode_b1`.
DERIVED = {
    "Bus": lambda result: f"{result['bandwidth_utilization']:.0%}",
    "Plain step, ms": lambda result: f"{result['step_us'] / 1e3:.2f}",
    "Round, ms": lambda result: f"{result['round_us'] / 1e3:.2f}",
    "Ratio": lambda result: f"{result['round_us'] / result['step_us']:.2f}",
    "Projected tokens/s": lambda result: f"{round(PROJECTED_TOKENS_PER_ROUND * 1e6 / result['round_us'], -1):,.0f}",
}


@dataclass
class Row:
    line: int
    name: str
    cells: dict[str, str]

    def words(self) -> list[str]:
        return self.name.replace("`", "").split()

    def arguments(self) -> list[str]:
        shape, *rest = self.words()
        return [f"random:{shape}", *(["--quant"] if rest and not rest[0].startswith("-") else []), *rest]


def rows(lines: list[str]) -> Iterator[Row]:
    """Those of the tables whose first column is `Run`."""
    heading: list[str] = []
    for number, line in enumerate(lines):
        first, *rest = [cell.strip() for cell in line.split("|")[1:-1]] or [""]
        if first in ("Run", ""):
            heading = rest
        elif heading and first != "---":
            yield Row(number, first, dict(zip(heading, rest, strict=True)))


def figures(cell: str) -> list[float]:
    """Ours, and then the peer's if there is one."""
    return [float(text.replace(",", "")) for text in re.findall(r"[\d,.]+", cell)]


def workload(column: str) -> str:
    return "decode_b1" if column in DERIVED else WORKLOADS.get(column) or f"decode_b{column.removeprefix('Batch ')}"


def rewritten(column: str, cell: str, result: dict[str, Any]) -> str:
    if column in DERIVED:
        return DERIVED[column](result)
    ours = f"{result['value']:,.{1 if column == FIRST_TOKEN else 0}f}"
    if not (peer := cell.replace("*", "").partition(" / ")[2]):
        return ours
    wins = (result["value"] > figures(peer)[0]) != (column == FIRST_TOKEN)
    return f"**{ours}** / {peer}" if wins else f"{ours} / **{peer}**"


def measure(binary: str, row: Row, flags: list[str]) -> str:
    """The row's new line."""
    names = dict.fromkeys(workload(column) for column, cell in row.cells.items() if cell)
    if "Round, ms" in row.cells:
        flags = ["--num-speculative-tokens", "3", *flags]
    command = [binary, "bench", *row.arguments(), "--workload", ",".join(names), "--json", *flags]
    report = json.loads(subprocess.check_output(command))
    if report["skipped"]:
        raise ValueError(f"workloads were skipped: {report['skipped']}")
    results = {result["name"]: result for result in report["results"]}
    cells = [cell and rewritten(column, cell, results[workload(column)]) for column, cell in row.cells.items()]
    return f"| {row.name} |" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("pages", nargs="*", type=Path, default=[DOCS / "performance.md", DOCS / "speculation.md"])
    parser.add_argument("--rows", default="", metavar="PATTERN", help="only the runs that this regex finds")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    measured, failures = 0, []
    for page in args.pages:
        lines = page.read_text(encoding="utf-8").split("\n")
        for row in [row for row in rows(lines) if re.search(args.rows, " ".join(row.words()))]:
            try:
                lines[row.line] = measure(args.binary, row, flags)
            except (subprocess.CalledProcessError, ValueError) as error:
                failures.append(f"{row.name} keeps its old figures: {error}")
                continue
            page.write_text("\n".join(lines), encoding="utf-8")
            print(lines[row.line], flush=True)
            measured += 1
    if failures or not measured:
        sys.exit("\n".join(failures) or "no row was found")


if __name__ == "__main__":
    main()
