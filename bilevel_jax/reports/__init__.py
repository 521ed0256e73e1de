"""Curves and tables of runs."""

from bilevel_jax.reports.figures import plot_bars, plot_curves
from bilevel_jax.reports.records import Groups, Record, group_records, read_records
from bilevel_jax.reports.statistics import compute_standard_error
from bilevel_jax.reports.tables import format_estimate, format_markdown_table, format_results_table

__all__ = [
    "Groups",
    "Record",
    "compute_standard_error",
    "format_estimate",
    "format_markdown_table",
    "format_results_table",
    "group_records",
    "plot_bars",
    "plot_curves",
    "read_records",
]
