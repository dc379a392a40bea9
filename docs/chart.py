"""Draws the charts, most from benchmarks.md. Needs matplotlib: python docs/chart.py"""

import pathlib
import re
import sys
from collections.abc import Mapping
from typing import Any

from matplotlib import pyplot

DOCS = pathlib.Path(__file__).parent
OURS, THEIRS, FLOOR = "#1f6feb", "#9aa4b0", "#24292f"
STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "jax_ep",  # The same tables then give the same files.
}

Table = dict[str, list[float]]


def read_table(heading: str) -> Table:
    """The first table under a heading: each row's label, and its cells' first numbers."""
    section = (DOCS / "benchmarks.md").read_text().split(f"\n## {heading}\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    rows = (line.strip("|").split("|") for line in lines if "---" not in line)
    return {label.strip(): list(map(_read_number, cells)) for label, *cells in rows}


def _read_number(cell: str) -> float:
    found = re.search(r"\d[\d,]*(\.\d+)?", cell)
    return float(found[0].replace(",", "")) if found else float("nan")


def draw_pairs(axes: Any, pairs: Mapping[str, tuple[float, float]], baseline: str) -> None:
    for side, (name, color) in enumerate([("jax_ep", OURS), (baseline, THEIRS)]):
        places = [index + 0.4 * side - 0.2 for index in range(len(pairs))]
        times = [pair[side] for pair in pairs.values()]
        axes.bar_label(axes.bar(places, times, 0.38, color=color, label=name), fmt="{:,.0f}")
    axes.set_xticks(range(len(pairs)), pairs)
    axes.set_xlim(-0.6, len(pairs) - 0.4)


def draw_eight_ranks(axes: Any) -> None:
    table = read_table("8 ranks, 4096 tokens each")
    works = "plan + dispatch", "combine", "plan + FP8 dispatch"
    pairs = {work: (table[work][0], table[work][2]) for work in works}
    draw_pairs(axes, pairs, "DeepEP V2, measured separately")
    axes.hlines(table["floor"][0], -0.5, 1.5, FLOOR, "dashed", label="floor in bfloat16")
    axes.set_title("8 ranks of 4096 tokens")


def draw_one_rank(axes: Any) -> None:
    table = read_table("One rank on all SMs, 4096 tokens")
    ours, plain, *_ = table["plan, dispatch, combine and both backward passes"]
    draw_pairs(axes, {"forward and backward": (ours, plain)}, "plain XLA")
    axes.set_title("One rank")


def draw_speed() -> Any:
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.2), width_ratios=[3, 1], layout="tight")
    for axes, draw in zip(panels, [draw_eight_ranks, draw_one_rank], strict=True):
        draw(axes)
        axes.set(ylabel="µs", ylim=(0, 1.5 * axes.get_ylim()[1]))
        axes.legend(loc="upper right")
    figure.suptitle("All ranks on one H100, so not NVLink or RDMA. Lower is better.")
    return figure


def draw_sms() -> Any:
    table = read_table("Time against SMs")
    sms = table.pop("SMs per rank")
    figure, axes = pyplot.subplots(figsize=(5, 3.2), layout="tight")
    for work, times in table.items():
        axes.loglog(sms, times, "o-", label=work)
    axes.minorticks_off()
    axes.set_xticks(sms, map("{:.0f}".format, sms))
    ticks = [1000 * 2**power for power in range(6)]
    axes.set_yticks(ticks, map("{:,}".format, ticks))
    axes.set(xlabel="SMs per rank", ylabel="µs", title="8 ranks on one H100")
    axes.legend()
    return figure


def draw_loss() -> Any:
    table = read_table("FP8 accuracy")
    figure, axes = pyplot.subplots(figsize=(5, 3.2), layout="tight")
    axes.semilogy(table["step"], table["bfloat16"], color=THEIRS, linewidth=4, label="bfloat16")
    axes.semilogy(table["step"], table["FP8"], "o--", color=OURS, markersize=4, label="FP8")
    axes.set(xlabel="step", ylabel="loss", title="One seed, on an H100")
    axes.legend()
    return figure


def draw_balance() -> Any:
    sys.path.append(str(DOCS.parent))
    from benchmarks import balance

    figure, panels = pyplot.subplots(1, 3, figsize=(8, 2.8), sharey=True, layout="tight")
    for axes, (layer, ids) in zip(panels, balance.read_granite().items(), strict=True):
        before, after, _ = balance.lend(ids, balance.GRANITE_EXPERTS, 8, 1)
        axes.bar([rank - 0.2 for rank in range(8)], before, 0.38, color=THEIRS, label="before")
        axes.bar([rank + 0.2 for rank in range(8)], after, 0.38, color=OURS, label="after")
        axes.set(xticks=range(8), xlabel="rank", title=f"Layer {layer}")
    panels[0].set_ylabel("rows")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="upper right", ncols=2)
    figure.suptitle("Granite's real routing, with spare_experts=1")
    return figure


def main() -> None:
    pyplot.rcParams.update(STYLE)
    charts = {"speed": draw_speed, "sms": draw_sms, "loss": draw_loss, "balance": draw_balance}
    for name, draw in charts.items():
        draw().savefig(DOCS / f"{name}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
