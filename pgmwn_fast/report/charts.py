"""Works out the geometry of the report's charts, which `parts.html` draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

_MOST_X_TICKS = 8


@dataclass(frozen=True)
class Chart:
    """Evenly spaced values over a y axis that starts at 0, or a logarithmic one."""

    title: str
    x_title: str
    labels: Sequence[str]
    series: Mapping[str, Sequence[float]]
    kind: Literal["points", "area", "bars"] = "points"
    is_share: bool = False
    is_logarithmic: bool = False
    band: tuple[Sequence[float], Sequence[float]] | None = None
    """A low and a high value per label."""

    width: ClassVar = 480
    height: ClassVar = 240
    left: ClassVar = 52
    right: ClassVar = 468
    top: ClassVar = 18
    bottom: ClassVar = 196

    def _y_ticks(self) -> np.ndarray:
        highest = max(map(max, [*self.series.values(), *(self.band or ())]))
        if self.is_share or not highest:
            highest = 1.0
        if self.is_logarithmic:
            return 10 ** np.arange(math.ceil(math.log10(highest)) + 1)
        power = 10 ** math.floor(math.log10(highest / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
        return step * np.arange(math.ceil(highest / step) + 1)

    @property
    def slot(self) -> float:
        return (self.right - self.left) / len(self.labels)

    def xs(self) -> list[float]:
        return (self.left + self.slot * (np.arange(len(self.labels)) + 0.5)).round(1).tolist()

    def ys(self, values: Sequence[float] | np.ndarray) -> list[float]:
        scaled = np.append(values, self._y_ticks()[-1])
        if self.is_logarithmic:
            scaled = np.log(np.maximum(2 * scaled, 1))  # so that 1 lies above the axis
        return (self.bottom - (self.bottom - self.top) * scaled[:-1] / scaled[-1]).round(1).tolist()

    def shown(self, value: float) -> str:
        if self.is_share:
            return f"{value:.0%}"
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def x_ticks(self) -> list[tuple[float, str]]:
        return list(zip(self.xs(), self.labels, strict=True))[:: math.ceil(len(self.labels) / _MOST_X_TICKS)]

    def y_ticks(self) -> list[tuple[float, str]]:
        ticks = self._y_ticks()
        return list(zip(self.ys(ticks), map(self.shown, ticks), strict=True))

    def marks(self, values: Sequence[float]) -> list[tuple[float, float, str, str]]:
        """Returns each value's x, y, label and text."""
        return list(zip(self.xs(), self.ys(values), self.labels, map(self.shown, values), strict=True))

    def points(self, values: Sequence[float], back_along: Sequence[float] | None = None) -> str:
        """Returns the SVG points of a line, or of the outline of the area between two."""
        points = list(zip(self.xs(), self.ys(values), strict=True))
        if back_along is not None:
            points += reversed(list(zip(self.xs(), self.ys(back_along), strict=True)))
        return " ".join(f"{x},{y}" for x, y in points)
