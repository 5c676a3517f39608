"""The chart: a panel of bars for each figure, as SVG."""

from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from benchmarks.tables import number

_WIDTH, _LABELS, _BARS, _ROW, _TITLE = 420, 115, 235, 22, 48


def _panel(title: str, values: Mapping[str, float]) -> Iterator[str]:
    yield f'<text x="16" y="30" font-weight="bold">{escape(title)}</text>'
    for row, (name, value) in enumerate(values.items()):
        y, length = _TITLE + row * _ROW, max(value / (max(values.values()) or 1) * _BARS, 1)
        colour, weight = ("#0969da", "bold") if name == "bareloop" else ("#afb8c1", "normal")
        text = f'<text y="{y + 12}" font-weight="{weight}"'
        yield f'{text} x="{_LABELS}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{_LABELS + 8}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>'
        yield f'{text} x="{_LABELS + length + 14:.1f}">{number(value)}</text>'


def draw(panels: Mapping[str, Mapping[str, float]]) -> str:
    """Two panels to a row. The white ground keeps it legible on a dark page."""
    step = _TITLE + _ROW * max(map(len, panels.values()))
    width, height = 2 * _WIDTH, step * ((len(panels) + 1) // 2) + 12
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for index, (title, values) in enumerate(panels.items()):
        place = f"translate({index % 2 * _WIDTH} {index // 2 * step})"
        lines += [f'<g transform="{place}">', *_panel(title, values), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
