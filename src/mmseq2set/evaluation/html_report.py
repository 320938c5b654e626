"""Writes a report as one self-contained HTML file, with SVG plots and no scripts."""

import base64
from html import escape
from pathlib import Path

from ..utils.files import check_output_path, write_atomically
from ..utils.formatting import replace_control_characters
from .figures import Plot, render_plots
from .formatting import ReportTable, build_report_tables
from .ground_truth import Report

HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2937; background: white; max-width: 68rem; margin: auto;
       padding: 1rem 1.5rem 3rem; }
h1 { font-size: 1.6rem; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
p { color: #4b5563; font-size: .9rem; margin: .3rem 0; }
div { overflow-x: auto; margin-bottom: .6rem; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #e5e7eb; white-space: nowrap; }
td:first-child { white-space: normal; overflow-wrap: anywhere; min-width: 9rem; max-width: 20rem; }
th { border-color: #6b7280; }
img { max-width: 100%; }
</style>"""


def check_html_path(path: str | Path, *, overwrite: bool) -> None:
    """Raise a `ValueError` if `write_html_report` would not write to `path`."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html needs a file name that ends in .html; got {path}.")
    check_output_path(path, overwrite=overwrite)


def write_html_report(report: Report, path: str | Path, title: str = "Evaluation", *, overwrite: bool = False) -> None:
    """Write a report as an HTML page.

    Args:
        report: The result of `evaluate`.
        path: The file to write.
        title: The page's title.
        overwrite: Replace `path` if it exists.

    Raises:
        ValueError: If `path` does not end in .html, or exists and `overwrite` is false.
    """
    check_html_path(path, overwrite=overwrite)
    summary, *tables = map(_render_table, build_report_tables(report))
    elements = [HTML_HEAD, _render_element("title", title), _render_element("h1", title), summary]
    elements += [*map(_render_plot, render_plots(report, "svg")), *tables, "</html>\n"]
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text("\n".join(elements), "utf-8")


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(replace_control_characters(text))}</{tag}>"


def _render_table(table: ReportTable) -> str:
    notes = "".join(_render_element("p", note) for note in table.notes)
    return f"{_render_element('h2', table.title)}<div>{table.format_lines('html')}</div>{notes}"


def _render_plot(plot: Plot) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(plot.content).decode()}"
    image = f'<img alt="{escape(replace_control_characters(plot.title))}" src="{source}">'
    return _render_element("h2", plot.title) + image + _render_element("p", plot.caption)
