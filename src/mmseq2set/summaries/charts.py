"""Computes the axes of charts, and the geometry of those in SVG."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CHART_WIDTH = 400
CHART_HEIGHT = 160
PLOT_LEFT = 38
PLOT_RIGHT = 392
PLOT_TOP = 8
PLOT_BOTTOM = 138
MAX_X_TICK_COUNT = 4
MAX_MARKED_POINTS = 40
AXIS_LIMITS = (0.01, 0.02, 0.04, 0.06, 0.1, 0.16, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)


class Tick(NamedTuple):
    position: float
    text: str


def get_axis_limit(max_fraction: float) -> float:
    """Return the smallest round upper limit of an axis that holds `max_fraction`."""
    return next(limit for limit in AXIS_LIMITS if limit >= max_fraction)


@dataclass(frozen=True)
class TrendAxes:
    """Maps periods and fractions to SVG coordinates. A period without rows keeps its width, and breaks a line.

    Attributes:
        period_names: Every period from the first to the last.
        limit: The fraction at the top.
    """

    period_names: list[str]
    limit: float

    @property
    def period_width(self) -> float:
        return (PLOT_RIGHT - PLOT_LEFT) / len(self.period_names)

    @property
    def x_ticks(self) -> list[Tick]:
        step = -(-len(self.period_names) // MAX_X_TICK_COUNT)
        indices = range(0, len(self.period_names), step)
        return [Tick(self.get_x(index), self.period_names[index]) for index in indices]

    @property
    def y_ticks(self) -> list[Tick]:
        return [Tick(self.get_y(value), f"{100 * value:g}%") for value in (0, self.limit / 2, self.limit)]

    def get_x(self, period_index: float) -> float:
        return round(PLOT_LEFT + (period_index + 0.5) * self.period_width, 2)

    def get_y(self, fraction: float) -> float:
        return round(PLOT_BOTTOM - (PLOT_BOTTOM - PLOT_TOP) * min(fraction / self.limit, 1), 1)

    def get_line_path(self, period_indices: np.ndarray, fractions: np.ndarray) -> str:
        """Return the SVG path of a line through consecutive periods."""
        return "".join(
            "M" + " ".join(map(self._format_point, period_indices[run], fractions[run]))
            for run in _split_runs(period_indices)
        )

    def get_marker_path(self, period_indices: np.ndarray, fractions: np.ndarray) -> str:
        """Return zero-length segments, which a round line cap draws as dots. A long series marks only lone points."""
        runs = _split_runs(period_indices)
        if len(self.period_names) > MAX_MARKED_POINTS:
            runs = [run for run in runs if len(run) == 1]
        return "".join(
            f"M{self._format_point(period_indices[index], fractions[index])}h0" for run in runs for index in run
        )

    def get_band_path(self, period_indices: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
        """Return the SVG path of the area between the bounds. A lone period gets a bar."""
        polygons = []
        for run in _split_runs(period_indices):
            positions = period_indices[run]
            if len(run) == 1:
                positions = positions + np.array([-0.2, 0.2])
                run = run.repeat(2)
            upper_edge = map(self._format_point, positions, high[run])
            lower_edge = map(self._format_point, positions[::-1], low[run][::-1])
            polygons.append(f"M{' '.join([*upper_edge, *lower_edge])}z")
        return "".join(polygons)

    def _format_point(self, period_index: float, fraction: float) -> str:
        return f"{self.get_x(period_index):g},{self.get_y(fraction):g}"


def get_timeline_path(time_ranges: np.ndarray, duration: float) -> str:
    """Return the SVG path of a block for each `[start, end]`, in a box of 1,000 by 1."""
    blocks = 1000 * time_ranges / duration
    return "".join(f"M{start:.1f},0H{end:.1f}V1H{start:.1f}z" for start, end in blocks.tolist())


def _split_runs(period_indices: np.ndarray) -> list[np.ndarray]:
    """Return the positions in the ascending `period_indices` of each run of consecutive periods."""
    runs = np.split(np.arange(len(period_indices)), np.flatnonzero(np.diff(period_indices) > 1) + 1)
    return [run for run in runs if len(run)]
