"""Measurements of this server alone. Each module's `run` yields Markdown as it goes."""

from collections.abc import Iterable

from benchmarks.markdown import table, verdict

Target = tuple[str, str, str, bool]  # what, measured, target, whether it was met


def targets(rows: Iterable[Target]) -> str:
    header = ["What", "Measured", "Target", "Result"]
    return table(header, ([*cells, verdict(met)] for *cells, met in rows))
