"""Draws the examples' logs as learning curves.

python examples/plot.py curves.svg seed-1.log seed-2.log
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path


def read_log(text: str) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for line in re.findall(r"^steps=.*", text, re.MULTILINE):
        for name, value in re.findall(r"(\S+)=(\S+)", line):
            columns.setdefault(name, []).append(float(value))
    return columns


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw learning curves")
    parser.add_argument("chart", type=Path)
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--level", nargs=2, metavar=("RETURN", "NAME"), help="a line to compare")
    args = parser.parse_args(argv)
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise SystemExit("this needs matplotlib: pip install 'replay-server[examples]'") from None

    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(5.5, 2.4), layout="constrained")
        axes = figure.add_subplot(xlabel="environment steps", ylabel="mean return")
        for path in args.logs:
            if not (log := read_log(path.read_text(encoding="utf-8"))):
                parser.error(f"{path} has no line that starts with steps=")
            axes.plot(log["steps"], log["return"], label=path.stem)
        if args.level:
            axes.axhline(float(args.level[0]), label=args.level[1], color="grey", linestyle=":")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(args.chart)


if __name__ == "__main__":
    main()
