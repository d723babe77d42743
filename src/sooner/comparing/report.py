"""A comparison as one HTML page, which loads nothing else."""

import base64
import html
import io
import json

from sooner.comparing import plot
from sooner.comparing.comparison import Comparison
from sooner.comparing.terminal import HEADINGS, cells
from sooner.errors import printable

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 52rem;
  margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; line-height: 1.3 } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #ddd; text-align: right;
  white-space: nowrap }
:is(th, td):is(:first-child, :last-child) { text-align: left; white-space: normal }
td:first-child { font-weight: 600; min-width: 6rem } td:last-child, .quiet { color: #555 }
img { width: 100%; max-width: 36rem }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .6rem }
ul.legend { list-style: none; padding: 0; display: flex; flex-wrap: wrap; gap: 0 1.2rem }
@media (max-width: 36rem) {
  tr { display: grid; grid-template-columns: repeat(4, 1fr); border-bottom: 1px solid #ddd }
  th, td { border: 0; padding: .15rem 0; text-align: left }
  :is(th, td):is(:first-child, :last-child) { grid-column: 1 / -1 }
  th:is(:first-child, :last-child) { display: none }
}
"""


def _text(value: str) -> str:
    return html.escape("\n".join(map(printable, value.splitlines())))


def _plot(comparison: Comparison) -> str:
    figure = plot.score_against_time(comparison)
    legend = [
        f'<li><span style="color:{mark.colour}">{mark.sign}</span> {_text(name)}</li>'
        for name, mark in plot.marks(comparison).items()
    ]
    figure.savefig(picture := io.BytesIO(), format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return (
        f'<img alt="The score of each run against its time" src="{source}">'
        f'<ul class="legend">{"".join(legend)}</ul><p class="quiet">Each mark is a whole run, with '
        "its schedule fitted to its length. The dashed line is the plain run's score.</p>"
    )


def page(comparison: Comparison) -> str:
    def row(tag: str, texts: tuple[str, ...] | list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(text)}</{tag}>' for text in texts)}</tr>"

    setting = _text(", ".join(f"{n} {comparison.setting.get(n)}" for n in ("sooner", "torch")))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">",
        f"<title>sooner: {_text(comparison.task)}</title><style>{_STYLE}</style>",
        f"<h1>{_text(comparison.verdict)}</h1>",
        f'<p class="quiet">{_text(comparison.task)}: {len(comparison.runs)} runs with {setting}. '
        "An interval is for 95%, from seeds that had no part in choosing the recipe.</p>",
        *(f"<p>{_text(note)}</p>" for note in comparison.notes),
        f"<table>{row('th', HEADINGS)}",
        *(row("td", cells(arm)) for arm in comparison.arms),
        "</table>",
        f"<h2>Score against time</h2>{_plot(comparison)}",
    ]
    if comparison.config is not None:
        config = json.dumps(comparison.config, indent=2)
        parts.append(f"<h2>The winner's config</h2><pre>{_text(config)}</pre>")
    if reports := [run.report for run in comparison.runs if run.recipe == comparison.best]:
        parts.append(f"<h2>What the winner applied</h2><pre>{_text(reports[-1])}</pre>")
    for run in comparison.runs:
        if run.error is not None:
            details = _text(f"{run.error}.\n{run.traceback}")
            parts.append(f"<h2>{_text(run.recipe)} failed</h2><pre>{details}</pre>")
    return "\n".join([*parts, "</html>"])
