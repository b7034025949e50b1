"""The model card and the HTML report of a model directory."""

from cast_export.report.card import write_card
from cast_export.report.page import REPORT_FILE, write_report

__all__ = ["REPORT_FILE", "write_card", "write_report"]
