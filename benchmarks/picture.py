"""Draws the manual's pictures from a run's results: python -m benchmarks.picture RESULTS FOLDER."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

# For each panel, its modes with their line styles.
PANELS = {
    "4-bit weights": {"W4A16": "-", "W4A8": "--", "W4A8, fast": ":"},
    "8-bit weights": {"W8A16": "-", "W8A8": "--"},
}
CONTESTANTS = {"tuned": ("pycublaslt", "#1565c0", "o"), "Humming": ("Humming", "#e07b00", "s")}
# For each suite, its model, and its bars with the rows that they show.
MODELS = {
    "generate": (
        "Llama 3 8B's shapes",
        {
            "generate": "Plain generate at repeated lengths",
            "graph_decode": "graph_decode",
            "compiled": "graph_decode, compiled",
        },
    ),
    "mixture": ("Qwen3-30B-A3B's shapes", {"generate": "Plain generate", "graph_decode": "graph_decode"}),
}
SIDES = {"BF16": ("Stock BF16", "grey", -0.2), "ours": ("pycublaslt INT4", "#1565c0", 0.2)}


def speed_ups(rows, mode, who):
    ratios = defaultdict(list)
    for row in rows:
        if row[""] == mode and who in row:
            ratios[row.get("M") or row["M, N, K"][0]].append(row["torch BF16"] / row[who])
    return {m: geometric_mean(values) for m, values in sorted(ratios.items())}


def draw_speed_ups(results, figure):
    rows = results["quantized"]["rows"] + results["prefill"]["rows"]
    for axes, (title, modes) in zip(figure.subplots(1, 2, sharey=True), PANELS.items()):
        for who, (label, colour, marker) in CONTESTANTS.items():
            for mode, style in modes.items():
                if (points := speed_ups(rows, mode, who)) and not (who == "Humming" and "fast" in mode):
                    axes.plot(
                        *zip(*points.items()), style, color=colour, marker=marker, markersize=4, label=f"{label} {mode}"
                    )
        counts = list(speed_ups(rows, next(iter(modes)), "tuned"))
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=title, xscale="log", xlabel="Rows", ylabel="Speed-up over torch BF16")
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
        axes.label_outer()
        axes.legend(frameon=False, loc="upper right", fontsize="small")
    figure.suptitle(f"{results['versions']['GPU']}, geometric means over five layer shapes", fontsize=9)


def draw_tokens(results, figure):
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[len(bars) for _, bars in MODELS.values()])
    for axes, (suite, (title, bars)) in zip(panels, MODELS.items()):
        by_name = {row[""]: row for row in results[suite]["rows"]}
        rows = [by_name[f"{name}: tokens a second"] for name in bars.values()]
        for side, (label, colour, shift) in SIDES.items():
            points = {place + shift: row[side] for place, row in enumerate(rows) if side in row}
            axes.bar_label(axes.bar(points.keys(), points.values(), 0.4, color=colour, label=label), fmt="%.0f")
        axes.set(title=title, ylabel="Tokens a second", xticks=range(len(bars)), xticklabels=list(bars))
        axes.margins(y=0.1)
        axes.label_outer()
    panels[0].legend(frameon=False, loc="upper left")
    figure.suptitle(f"{results['versions']['GPU']}, one sequence through transformers", fontsize=9)


PICTURES = {"speed-up.png": (draw_speed_ups, {"quantized", "prefill"}), "tokens.png": (draw_tokens, MODELS.keys())}


def draw(results, folder):
    """Each picture whose suites have run."""
    for name, (draw_on, suites) in PICTURES.items():
        if results.keys() >= suites:
            from matplotlib.figure import Figure

            draw_on(results, figure := Figure(figsize=(9, 3.6), layout="constrained"))
            figure.savefig(Path(folder, name), dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
