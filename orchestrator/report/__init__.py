"""The HTML report: one file that works offline, on sweeps and on other runs' files."""

from orchestrator.report.page import write_report, write_sweep_report

__all__ = ["write_report", "write_sweep_report"]
