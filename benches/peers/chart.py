"""Renders speedups as an SVG bar chart."""

WIDTH, LEFT, TOP, ROW_HEIGHT = 680, 110, 40, 30
TITLE = "Training steps per second, relative to the faster of PyTorch and JAX"


def render_bar_chart(ratios: dict[str, float]) -> str:
    scale = (WIDTH - LEFT - 60) / max(1, *ratios.values())
    bottom, baseline_x = TOP + ROW_HEIGHT * len(ratios), LEFT + scale
    elements = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="24" font-weight="bold">{TITLE}</text>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, length = TOP + ROW_HEIGHT * row, ratio * scale
        elements += [
            f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="22" fill="#3b78b5"/>',
            f'<text x="{LEFT + length + 6:.1f}" y="{y + 16}">{ratio:.2f}x</text>',
        ]
    elements += [
        f'<path d="M{baseline_x:.1f} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{baseline_x:.1f}" y="{bottom + 16}" text-anchor="middle">the faster peer</text>',
    ]
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    font = 'font-family="sans-serif" font-size="14"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *elements, "</svg>\n"]
    )
