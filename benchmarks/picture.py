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
MODELS = ("Llama 3 8B", "Qwen3-30B-A3B", "Qwen3-1.7B", "Qwen3.5, 16 layers")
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
    axes, by_name = figure.subplots(), {row[""]: row for row in results["generate"]["rows"]}
    rows = [by_name[f"{name}: tokens a second"] for name in MODELS]
    for side, (label, colour, shift) in SIDES.items():
        places = [place + shift for place in range(len(rows))]
        axes.bar_label(axes.bar(places, [row[side] for row in rows], 0.4, color=colour, label=label), fmt="%.0f")
    axes.set(ylabel="Tokens a second", xticks=range(len(MODELS)), xticklabels=MODELS)
    axes.margins(y=0.1)
    axes.legend(frameon=False, loc="upper left")
    figure.suptitle(f"{results['versions']['GPU']}, plain generate on these models' shapes, one sequence", fontsize=9)


PICTURES = {"speed-up.png": (draw_speed_ups, {"quantized", "prefill"}), "tokens.png": (draw_tokens, {"generate"})}


def draw(results, folder):
    """Each picture whose suites have run."""
    for name, (draw_on, suites) in PICTURES.items():
        if results.keys() >= suites:
            from matplotlib.figure import Figure

            draw_on(results, figure := Figure(figsize=(9, 3.6), layout="constrained"))
            figure.savefig(Path(folder, name), dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
