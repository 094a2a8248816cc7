"""Line and bar charts as SVG text, so that a report needs no library and no network."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

# Colour-blind readers can tell these apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 250, 52, 16, 32, 36
Curve = Mapping[float, Sequence[float]]  # step -> its value in each seed


def ticks(low: float, high: float) -> list[float]:
    """Round values that cover the range.

    >>> ticks(0.04, 0.68), ticks(3, 3)
    ([0.0, 0.2, 0.4, 0.6, 0.8], [2.0, 2.5, 3.0, 3.5, 4.0])
    """
    low, high = (low - 1, high + 1) if math.isclose(low, high, abs_tol=1e-12) else (low, high)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return [
        float(f"{n * step:.12g}") for n in range(math.floor(low / step), math.ceil(high / step) + 1)
    ]


def text(x: float, y: float, words: str, anchor: str = "middle", style: str = 'fill="#555"') -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


class Frame:
    def __init__(self, title: str, values: Sequence[float], x_label: str):
        self.title, self.levels = title, ticks(min(values), max(values))
        self.parts = [text(LEFT, 18, title, "start", 'font-weight="600" font-size="13"')]
        self.parts.append(text((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4, x_label))
        for level in self.levels:
            self.parts.append(
                f'<path d="M{LEFT} {self.y(level):.1f}H{WIDTH - RIGHT}" stroke="#e4e4e4"/>'
            )
            self.parts.append(text(LEFT - 6, self.y(level) + 4, f"{level:g}", "end"))

    def y(self, value: float) -> float:
        return (
            HEIGHT
            - BOTTOM
            - (value - self.levels[0])
            / (self.levels[-1] - self.levels[0])
            * (HEIGHT - BOTTOM - TOP)
        )

    def svg(self, legend: Mapping[str, str]) -> str:
        for row, (name, colour) in enumerate(legend.items()):
            self.parts.append(
                f'<rect x="{LEFT}" y="{HEIGHT + 16 * row + 6}" '
                f'width="14" height="4" fill="{colour}"/>'
            )
            self.parts.append(text(LEFT + 20, HEIGHT + 16 * row + 12, name[:70], "start"))
        size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {HEIGHT + 16 * len(legend) + 6}"'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            'font-family="sans-serif" font-size="11" role="img">'
            f'<title>{escape(self.title)}</title><rect width="100%" height="100%" fill="#fff"/>'
            f"{''.join(self.parts)}</svg>"
        )


def colours(names: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}


def line_chart(title: str, curves: Mapping[str, Curve]) -> str:
    """A line for each curve's mean, in a band from its lowest seed to its highest.

    An empty curve keeps its colour.
    """
    legend = {name: colour for name, colour in colours(list(curves)).items() if curves[name]}
    if not legend:
        return ""
    frame = Frame(
        title,
        [value for curve in curves.values() for values in curve.values() for value in values],
        "step",
    )
    last = max(1, *(step for curve in curves.values() for step in curve))

    def x(step: float) -> float:
        return LEFT + step / last * (WIDTH - LEFT - RIGHT)

    def points(pairs: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{x(step):.1f},{frame.y(value):.1f}" for step, value in pairs)

    frame.parts += [
        text(x(t), HEIGHT - BOTTOM + 15, f"{t:g}")
        for t in ticks(0, last)
        if t <= last and t == int(t)
    ]
    for name, colour in legend.items():
        curve = sorted(curves[name].items())
        band = [(step, min(values)) for step, values in curve] + [
            (step, max(values)) for step, values in curve[::-1]
        ]
        line = [(step, fmean(values)) for step, values in curve]
        frame.parts.append(f'<polygon points="{points(band)}" fill="{colour}" opacity="0.18"/>')
        frame.parts.append(
            f'<polyline points="{points(line)}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
        )
        for step, value in line if len(line) <= 12 else ():
            frame.parts.append(
                f'<circle cx="{x(step):.1f}" cy="{frame.y(value):.1f}" r="2.6" fill="{colour}"/>'
            )
    return frame.svg(legend)


def bar_chart(title: str, x_label: str, series: Mapping[str, Mapping[float, float]]) -> str:
    places, legend = (
        sorted({place for bars in series.values() for place in bars}),
        colours(list(series)),
    )
    if not places:
        return ""
    frame = Frame(
        title, [0, *(height for bars in series.values() for height in bars.values())], x_label
    )
    slot = (WIDTH - LEFT - RIGHT) / len(places)
    width = 0.7 * slot / len(series)
    for column, place in enumerate(places):
        frame.parts.append(text(LEFT + (column + 0.5) * slot, HEIGHT - BOTTOM + 15, f"{place:g}"))
        for index, (name, bars) in enumerate(series.items()):
            left, top = LEFT + (column + 0.15) * slot + index * width, frame.y(bars.get(place, 0))
            size = f'width="{width:.1f}" height="{frame.y(0) - top:.1f}"'
            frame.parts.append(f'<rect x="{left:.1f}" y="{top:.1f}" {size} fill="{legend[name]}"/>')
    return frame.svg(legend)
