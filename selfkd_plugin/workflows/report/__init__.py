"""An experiment's report: JSON, tables in Markdown and LaTeX, and one HTML page."""

from .texts import ReportInputs, TrainingRun
from .writing import write_report

__all__ = ["ReportInputs", "TrainingRun", "write_report"]
