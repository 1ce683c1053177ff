"""`report.html`: one self-contained page on how a model scored and where it fails."""

from .page import REPORT_FILES, Report, write_report

__all__ = ["REPORT_FILES", "Report", "write_report"]
