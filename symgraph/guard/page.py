"""The report as HTML: no scripts, and nothing fetched."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from symgraph.guard.report import HERE, Report
from symgraph.printing.diagram import Arrow
from symgraph.printing.svg import HIGHLIGHT, Shape, draw

_FILLS = {"birth": HIGHLIGHT, "path": "#ffe9ea", "other": "#f6f8fa"}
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
        **{heading: _paragraphs(texts) for heading, texts in report.advice_by_heading().items()},
    }
    rows = "\n".join(f"<tr><th>{heading}</th><td>{cell}</td></tr>" for heading, cell in cells.items() if cell)
    top = f"<style>{_STYLE}</style><h1>{escape(report.title)}</h1>{_preformatted(report.source_lines())}"
    return f'<div class="symgraph-report">{top}<table>\n{rows}\n</table>{_figure(report)}</div>'


def _paragraphs(sentences: Sequence[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in sentences if text)


def _preformatted(lines: Sequence[str]) -> str:
    marked = [f"<b>{escape(s)}</b>" if s.endswith(HERE) or s.strip().startswith("^") else escape(s) for s in lines]
    return "<pre>" + "\n".join(marked) + "</pre>" if lines else ""


def _without_cycles(arrows: Sequence[tuple[int, int]]) -> list[Arrow]:
    """A path that goes round a scan comes back to where it was, and a layered drawing cannot."""
    import networkx

    graph = networkx.DiGraph()
    for source, target in arrows:
        graph.add_nodes_from((source, target))
        if not networkx.has_path(graph, target, source):
            graph.add_edge(source, target)
    return [Arrow(source, target, i) for target in graph for i, source in enumerate(graph.predecessors(target))]


def _figure(report: Report) -> str:
    if not report.boxes:
        return ""
    shapes = [
        Shape(title, detail, _FILLS.get(role, "white"), is_highlighted=role != "other")
        for title, detail, role in report.boxes
    ]
    caption = "Data flows down. The bad value is born in the dark red box and follows the red path."
    return f"<figure><figcaption>{caption}</figcaption>{draw(shapes, _without_cycles(report.arrows))}</figure>"
