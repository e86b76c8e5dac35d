#!/usr/bin/env python3
"""Draws the results of workloads.py in docs/performance.md as docs/workloads.svg.

A workload with several scores is drawn at its lowest, and a score above 100% at 100%.
"""

import re

import rig

COLORS = {
    "seawall": "#0b62d6",
    "nginx": "#c2410c",
    "haproxy-tuned": "#15803d",
    "envoy-adaptive": "#9333ea",
}
PANEL_TITLES = {"healthy": "Healthy service", "overloaded": "Overloaded service"}
# In pixels.
LABEL_WIDTH = 125
PLOT_WIDTH = 280
PANEL_WIDTH = LABEL_WIDTH + PLOT_WIDTH + 30
PLOT_TOP = 78
BAR_HEIGHT = 6
ROW_GAP = 8

# The lowest score in percent, by workload and then by proxy.
Results = dict[str, dict[str, float]]


def parse_results(document: str, group: str) -> Results:
    results: Results = {}
    for block in re.findall(
        rf"^\$ bench/workloads\.py .*\b{group}\n([^`]*)", document, re.MULTILINE
    ):
        for line in block.splitlines():
            workload, proxy, *_ = line.split()
            scores = map(float, re.findall(r"([\d.]+)%", line))
            results.setdefault(workload, {})[proxy] = min(100.0, *scores)
    return results


def draw_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{text}</text>'


def draw_bar(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{color}"/>'


def draw_panel(left: int, title: str, results: Results, proxies: list[str]) -> list[str]:
    plot_left = left + LABEL_WIDTH
    row_height = BAR_HEIGHT * len(proxies) + ROW_GAP
    shapes = [draw_text(plot_left, PLOT_TOP - 26, title, 'font-weight="bold" font-size="14"')]
    for percent in (0, 50, 100):
        x = plot_left + PLOT_WIDTH * percent / 100
        shapes.append(draw_bar(x, PLOT_TOP - 4, 1, row_height * len(results), "#d4d4d8"))
        shapes.append(draw_text(x, PLOT_TOP - 8, f"{percent}%", 'text-anchor="middle"'))
    for row, (workload, scores) in enumerate(results.items()):
        top = PLOT_TOP + row * row_height
        shapes.append(draw_text(plot_left - 6, top + row_height / 2, workload, 'text-anchor="end"'))
        for proxy, score in scores.items():
            y = top + BAR_HEIGHT * proxies.index(proxy)
            width = max(1, PLOT_WIDTH * score / 100)
            shapes.append(draw_bar(plot_left, y, width, BAR_HEIGHT - 1, COLORS[proxy]))
    return shapes


def main() -> None:
    document = (rig.ROOT / "docs/performance.md").read_text()
    panels = {title: parse_results(document, group) for group, title in PANEL_TITLES.items()}
    measured = {proxy for panel in panels.values() for scores in panel.values() for proxy in scores}
    proxies = [proxy for proxy in COLORS if proxy in measured]
    width = PANEL_WIDTH * len(panels)
    height = PLOT_TOP + (BAR_HEIGHT * len(proxies) + ROW_GAP) * max(map(len, panels.values()))
    shapes = [draw_bar(0, 0, width, height, "white")]
    for index, proxy in enumerate(proxies):
        x = LABEL_WIDTH + 130 * index
        shapes += [draw_bar(x, 10, 12, 12, COLORS[proxy]), draw_text(x + 17, 20, proxy)]
    for index, (title, results) in enumerate(panels.items()):
        shapes += draw_panel(PANEL_WIDTH * index, title, results, proxies)
    root = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12" fill="#18181b">'
    )
    (rig.ROOT / "docs/workloads.svg").write_text("\n".join([root, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
