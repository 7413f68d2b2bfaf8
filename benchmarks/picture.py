"""Draws speed-up over torch BF16 against row count, from the results of the `quantized` and `prefill` suites."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

SUITES = {"quantized", "prefill"}
# For each panel, its modes with their line styles.
PANELS = {
    "4-bit weights": {"W4A16": "-", "W4A8": "--", "W4A8, fast": ":"},
    "8-bit weights": {"W8A16": "-", "W8A8": "--"},
}
CONTESTANTS = {"tuned": ("pycublaslt", "#1565c0", "o"), "Humming": ("Humming", "#e07b00", "s")}


def speed_ups(rows, mode, who):
    ratios = defaultdict(list)
    for row in rows:
        if row[""] == mode and who in row:
            ratios[row.get("M") or row["M, N, K"][0]].append(row["torch BF16"] / row[who])
    return {m: geometric_mean(values) for m, values in sorted(ratios.items())}


def draw(results, path):
    from matplotlib.figure import Figure

    rows = [row for suite in SUITES for row in results[suite]["rows"]]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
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
        axes.legend(frameon=False, loc="upper right")
    figure.suptitle(f"{results['versions']['GPU']}, geometric means over five layer shapes", fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
