"""Measurements of this server alone. Each module's `run` yields its parts as it goes."""

from benchmarks.targets import Target

Part = str | list[Target]  # Markdown, or what the run is judged by
