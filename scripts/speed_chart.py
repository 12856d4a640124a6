#!/usr/bin/env python3
"""Draws docs/speed.svg from the rows of docs/performance.md that have a peer. Needs matplotlib."""

import matplotlib.pyplot as plt
from speed_tables import DOCS, figures, rows

COLUMNS = ["Batch 1", "Batch 64"]
COLORS = {"warpline": "#1f6feb", "vLLM": "#8c959f", "llama.cpp": "#d4a72c"}
BAR_HEIGHT = 0.4


def main() -> None:
    table = rows((DOCS / "performance.md").read_text(encoding="utf-8").split("\n"))
    whole = [row for row in table if not row.name.endswith("*")]
    compared = [row for row in whole if all(" / " in row.cells.get(column, "") for column in COLUMNS)]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = plt.subplots(1, len(COLUMNS), sharey=True, figsize=(9, 5.6), layout="constrained")
    legend = {}
    for panel, column in zip(panels, COLUMNS, strict=True):
        for place, row in enumerate(compared):
            engines = ["warpline", "llama.cpp" if "ˡ" in row.cells[column] else "vLLM"]
            for side, engine, speed in zip([-0.5, 0.5], engines, figures(row.cells[column]), strict=True):
                legend[engine] = panel.barh(place + side * BAR_HEIGHT, speed, BAR_HEIGHT, color=COLORS[engine])
                panel.bar_label(legend[engine], fmt="{:,.0f}", padding=3, fontsize=8)
        panel.set(title=f"{column}, tokens/s", xticks=[], xmargin=0.12, ymargin=0.01)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].set_yticks(range(len(compared)), [" ".join(row.words()) for row in compared])
    panels[0].invert_yaxis()
    panels[-1].legend([legend[engine] for engine in COLORS], list(COLORS), loc="lower right", frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main()
