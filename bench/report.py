"""A table, and a plot, from pytest-benchmark's JSON: `python -m bench.report results.json [--plot speed.svg]`."""

import argparse
import json
import operator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


def load(paths):
    return [case["extra_info"] for path in paths for case in json.loads(Path(path).read_bytes())["benchmarks"]]


def verdict(value, target):
    if not target:
        return ""
    relation, bound = target.split()
    return "met" if {">=": operator.ge, "<=": operator.le}[relation](value, float(bound)) else "MISSED"


def row(*cells):
    return f"| {' | '.join(cells)} |"


def measured(label, value, target):
    return row(label, f"{value:.2f}", target, verdict(value, target))


def rows(cases):
    for case in cases:
        for label, value in case.get("ratios", {}).items():
            target = case.get("targets", {}).get(label, "")
            yield label, f"{value:.2f}", target, verdict(value, target)


def print_table(lines):
    table = Table("Measure", "Value", "Target", "", box=box.MARKDOWN)
    for line in lines:
        table.add_row(*line)
    Console(markup=False, width=130).print(table)


def plot(cases, path):
    import matplotlib.pyplot as plt

    cases = [case for case in cases if "generate()" in case.get("title", "")]
    heights = [len(case["milliseconds"]) + 1 for case in cases]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cgbackend", "font.size": 9})
    figure, axes = plt.subplots(len(cases), squeeze=False, figsize=(7.5, 0.27 * sum(heights)), height_ratios=heights)
    for case, (axis,) in zip(cases, axes, strict=True):
        times = case["milliseconds"]
        colors = ["#1f6fb2" if name.startswith(("cgbackend", "Runner")) else "#a8a8a8" for name in times]
        axis.bar_label(axis.barh(list(times), list(times.values()), color=colors), fmt="%.1f", padding=3)
        axis.set_title(f"{case['title']} (ms, lower is better)", loc="left", fontsize=9, fontweight="bold")
        axis.set(xticks=[], xlim=(0, 1.1 * max(times.values())))
        axis.invert_yaxis()
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--plot")
    args = parser.parse_args()
    print_table(rows(load(args.results)))
    if args.plot:
        plot(load(args.results), args.plot)
