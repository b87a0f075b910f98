"""The comparison as a picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.markdown import figure
from benchmarks.report import LABELS, Report
from benchmarks.workloads import WORKLOADS

COLOURS = {
    "ours": "#0072b2",
    "reverb": "#e69f00",
    "cpprb": "#999999",
    "remote": "#56b4e9",
    "released": "#009e73",
}


def draw_chart(report: Report, path: Path) -> None:
    """One panel a workload, each on a linear scale of its own so that bars can be compared."""
    rows = (len(report.speeds) + 1) // 2
    height = 1 + (0.35 + 0.25 * len(report.contenders)) * rows
    picture = Figure(figsize=(9, height), layout="constrained")
    for place, (name, row) in enumerate(report.speeds.items(), 1):
        axes = picture.add_subplot(rows, 2, place)
        axes.set_title(WORKLOADS[name].title, loc="left", fontsize=10)
        for line, (who, result) in enumerate(row.items()):
            slowest, fastest = min(result.rates), max(result.rates)
            axes.barh(line, result.rate, color=COLOURS[who])
            axes.plot([slowest, fastest], [line, line], color="black", linewidth=0.8)
            axes.text(fastest, line, f"  {figure(result.rate)}", va="center", fontsize=9)
        axes.set_xlim(0, 1.3 * max(max(result.rates) for result in row.values()))
        axes.set_ylim(len(report.contenders) - 0.4, -0.6)
        axes.set_axis_off()
    picture.legend(
        handles=[Patch(color=COLOURS[who], label=LABELS[who]) for who in report.contenders],
        title="Items a second: the median, with a line from the slowest round to the fastest",
        loc="outside upper center",
        ncols=3,
        frameon=False,
    )
    picture.savefig(path)
