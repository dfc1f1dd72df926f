"""Charts as coordinates, which the page's template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 300, 130  # of the area inside the axes
_MOST_POINTS = 200
_BARS_A_SIDE = 10

Points = Sequence[tuple[float, float]]
Tick = tuple[float, str]  # its place and label


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    side: str
    label: str


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, Points]
    bars: list[Bar]


def _round_step(least: float) -> float:
    """The first of 1, 2 and 5 times a power of ten that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


class _Axis:
    def __init__(self, low: float, high: float, length: float, least_step: float = 1e-6) -> None:
        self.step = _round_step(max((high - low or abs(high)) / 5, least_step))
        self.first = math.floor(low / self.step)
        self.last, self.length = max(math.ceil(high / self.step), self.first + 1), length

    def place(self, value: float) -> float:
        return round((value / self.step - self.first) / (self.last - self.first) * self.length, 1)

    def ticks(self) -> list[Tick]:
        return [(self.place(n * self.step), f"{n * self.step:g}") for n in range(self.first, self.last + 1)]


def line_chart(title: str, x_label: str, series: Mapping[str, Points]) -> Chart:
    """A long series is shown as the means of its stretches."""
    thinned = {
        name: np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), _MOST_POINTS))])
        for name, points in series.items()
    }
    xs, ys = np.concatenate(list(thinned.values())).T
    x, y = _Axis(0, xs.max(), WIDTH, least_step=1), _Axis(ys.min(), ys.max(), HEIGHT)
    lines: dict[str, Points] = {name: [(x.place(a), y.place(b)) for a, b in own] for name, own in thinned.items()}
    return Chart(title, x_label, x.ticks(), y.ticks(), lines, [])


def histogram(title: str, x_label: str, gains: NDArray[np.float64]) -> Chart:
    """Centred on 0. The outermost bars also hold all that lies beyond them."""
    gains = gains[np.isfinite(gains)]
    reach = np.quantile(np.abs(gains), 0.98) if len(gains) else 0
    step = _round_step(max(reach / _BARS_A_SIDE, 0.1))
    places = np.clip(np.round(gains / step), -_BARS_A_SIDE, _BARS_A_SIDE).astype(int)
    counts = np.bincount(places + _BARS_A_SIDE, minlength=2 * _BARS_A_SIDE + 1)
    y, width = _Axis(0, counts.max(), HEIGHT, least_step=1), WIDTH / len(counts)
    bars, ticks = [], []
    for number, count in enumerate(counts):
        place = number - _BARS_A_SIDE
        label = {-_BARS_A_SIDE: "≤ ", _BARS_A_SIDE: "≥ "}.get(place, "") + f"{place * step:g}"
        side = "worse" if place < 0 else "better" if place else "level"
        bars.append(Bar(round(number * width, 1), round(width - 1, 1), y.place(count), side, f"{label}: {count}"))
        if place % 5 == 0:
            ticks.append((round((number + 0.5) * width, 1), label))
    return Chart(title, x_label, ticks, y.ticks(), {}, bars)
