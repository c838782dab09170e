"""Render the SVG chart in docs/performance.md."""

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 190, 480, 20


def render_bar_chart(results):
    """Return an SVG with one group of bars per scenario in `results`, on a common scale."""
    max_value, y, shapes = max(max(row.values()) for row in results.values()), 28, []
    shapes.append(_render_text(16, y, "Microseconds added to a view (lower is better)", "bold", 15))
    for scenario, row in results.items():
        y += ROW_HEIGHT + 12
        shapes.append(_render_text(16, y, scenario, "bold"))
        for name, value in sorted(row.items(), key=lambda item: item[1]):
            y += ROW_HEIGHT
            length = value / max_value * BAR_WIDTH
            color = "#0c6b48" if name == "django_ratelimiter" else "#b4bdb9"
            bar_size = f'width="{length:.0f}" height="15"'
            shapes += [
                _render_text(28, y, name),
                f'<rect x="{LABEL_WIDTH}" y="{y - 12}" {bar_size} fill="{color}"/>',
                _render_text(LABEL_WIDTH + length + 6, y, f"{value:.0f}"),
            ]
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 56}" height="{y + 20}"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening_tag, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _render_text(x, y, text, weight="normal", size=12):
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}" font-weight="{weight}">{text}</text>'
