"""A comparison as one HTML page, which loads nothing else."""

import base64
import html
import io
import json

from matplotlib.figure import Figure

from sooner.comparing.comparison import Comparison
from sooner.comparing.recipes import PLAIN
from sooner.comparing.terminal import HEADINGS, cells
from sooner.errors import printable

# Okabe and Ito's colours, each with a shape, so that no reader depends on colour alone.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_SHAPES = (("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("*", "★"))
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
    runs = [run for run in comparison.runs if run.error is None]
    figure, legend = Figure(figsize=(4.8, 3.4), layout="constrained"), []
    better = "higher" if comparison.goal == "max" else "lower"
    axes = figure.add_subplot(
        xlabel="time of the whole run (s)", ylabel=f"score ({better} is better)"
    )
    for index, name in enumerate(dict.fromkeys(run.recipe for run in runs)):
        colour, (shape, sign) = (
            _COLOURS[(index - 1) % len(_COLOURS)],
            _SHAPES[(index - 1) % len(_SHAPES)],
        )
        if name == PLAIN:
            colour, shape, sign = "#222222", "o", "●"
        own = [run for run in runs if run.recipe == name]
        axes.scatter(
            [r.seconds for r in own], [r.score for r in own], c=colour, marker=shape, alpha=0.8
        )
        legend.append(f'<li><span style="color:{colour}">{sign}</span> {_text(name)}</li>')
    for arm in comparison.arms[:1]:
        if arm.name == PLAIN and arm.score is not None:
            axes.axhline(arm.score, color="#222222", linestyle="--", linewidth=1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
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
    for run in comparison.runs:
        if run.error is not None:
            details = _text(f"{run.error}.\n{run.traceback}")
            parts.append(f"<h2>{_text(run.recipe)} failed</h2><pre>{details}</pre>")
    return "\n".join([*parts, "</html>"])
