"""The report as HTML: no scripts, and nothing fetched."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from symgraph.guard.report import HERE, Report
from symgraph.printing.layout import lay_out

_ROW, _HEIGHT, _CHARACTER, _PADDING = 68, 40, 7.3, 12
_STYLE = """
.symgraph-report { font: 15px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; padding: 1em; }
.symgraph-report h1 { font-size: 1.25em; margin: 0 0 .8em; }
.symgraph-report pre { font: 13px/1.4 ui-monospace, monospace; margin: 0; overflow-x: auto; color: inherit; }
.symgraph-report > pre { background: #f6f8fa; padding: .7em; border-radius: 6px; margin-bottom: .8em; }
.symgraph-report table { border-collapse: collapse; }
.symgraph-report th, .symgraph-report td { text-align: left; vertical-align: baseline; padding: .4em 1em .4em 0; }
.symgraph-report tr { border-bottom: 1px solid #d8dee4; background: none; }
.symgraph-report p { margin: 0 0 .2em; }
.symgraph-report b { color: #c21f30; }
.symgraph-report figure { margin: 1em 0 0; overflow-x: auto; }
.symgraph-report figcaption { color: #59636e; margin-bottom: .5em; }
.symgraph-report text { font: 12px ui-monospace, monospace; text-anchor: middle; fill: #1f2328; white-space: pre; }
.symgraph-report rect { fill: #f6f8fa; stroke: #9aa4ae; }
.symgraph-report polyline { fill: none; stroke: #9aa4ae; }
.symgraph-report .path rect { fill: #ffe9ea; stroke: #c21f30; }
.symgraph-report polyline.path { stroke: #c21f30; stroke-width: 2; }
.symgraph-report .birth rect { fill: #c21f30; stroke: #7d111d; }
.symgraph-report .birth text { fill: #fff; font-weight: bold; }
"""


def page(report: Report) -> str:
    head = f'<meta charset="utf-8"><title>{escape(report.title)}</title>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{fragment(report)}\n</body></html>\n'


def fragment(report: Report) -> str:
    cells = {
        "Why": _paragraphs(report.why),
        "Inputs": _preformatted([summary.text for summary in report.inputs]),
        "Subgraph": _preformatted(report.subgraph.splitlines()),
        "Reaches": _paragraphs([report.reaches]),
        "History": _paragraphs(report.history),
        "Try": _paragraphs(report.advice),
    }
    rows = "\n".join(f"<tr><th>{heading}</th><td>{cell}</td></tr>" for heading, cell in cells.items() if cell)
    top = f"<style>{_STYLE}</style><h1>{escape(report.title)}</h1>{_preformatted(report.source_lines())}"
    return f'<div class="symgraph-report">{top}<table>\n{rows}\n</table>{_figure(report)}</div>'


def _paragraphs(sentences: Sequence[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in sentences if text)


def _preformatted(lines: Sequence[str]) -> str:
    marked = [f"<b>{escape(s)}</b>" if s.endswith(HERE) or s.strip().startswith("^") else escape(s) for s in lines]
    return "<pre>" + "\n".join(marked) + "</pre>" if lines else ""


def _without_cycles(arrows: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """A path that goes round a scan comes back to where it was, and a layered drawing cannot."""
    import networkx

    graph = networkx.DiGraph()
    for source, target in arrows:
        graph.add_nodes_from((source, target))
        if not networkx.has_path(graph, target, source):
            graph.add_edge(source, target)
    return list(graph.edges)


def _figure(report: Report) -> str:
    if not report.boxes:
        return ""
    widths = [max(len(title), len(detail)) * _CHARACTER + 2 * _PADDING for title, detail, _ in report.boxes]
    arrows = _without_cycles(report.arrows)
    layout = lay_out(widths, arrows)
    centres = [(x + 2, row * _ROW + _HEIGHT / 2 + 2) for x, row in layout.places]
    parts = []
    for (source, target), route in zip(arrows, layout.routes, strict=True):
        ends = [(centres[place][0], centres[place][1] + side * _HEIGHT / 2) for place in route for side in (-1, 1)]
        points = " ".join(f"{x:.0f},{y:.0f}" for x, y in ends[1:-1])
        is_path = "other" not in (report.boxes[source][2], report.boxes[target][2])
        parts.append(f'<polyline class="{"path" if is_path else "other"}" points="{points}"/>')
    for (title, detail, role), width, (x, y) in zip(report.boxes, widths, centres, strict=False):
        parts.append(
            f'<g class="{escape(role)}"><rect x="{x - width / 2:.0f}" y="{y - _HEIGHT / 2:.0f}" width="{width:.0f}" '
            f'height="{_HEIGHT}" rx="5"/><text x="{x:.0f}" y="{y - 3 if detail else y + 4:.0f}">{escape(title)}</text>'
            f'<text x="{x:.0f}" y="{y + 13:.0f}">{escape(detail)}</text></g>'
        )
    size = f'width="{layout.width + 4:.0f}" height="{max(y for _, y in centres) + _HEIGHT / 2 + 2:.0f}"'
    caption = "Data flows down. The bad value is born in the dark red box and follows the red path."
    return f'<figure><figcaption>{caption}</figcaption><svg role="img" {size}>{"".join(parts)}</svg></figure>'
