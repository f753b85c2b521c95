"""Tests and slopes on raw columns: the factors from which a short summary is built."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.bins import Bins, LevelBins, NumberBins
from causal_ppl.frames.covariates import Covariates, NumberEncoder

# Quantiles: few enough that cuts are round, and closer in the tails, where slopes have most pull.
SHARES = (1 - np.cos(np.linspace(0, np.pi, 60))) / 2
MOST_SINGLED = 20  # of a category's labels; more are only tested in sets


@dataclass(frozen=True)
class Step:
    """One inside some of a column's bins, and zero elsewhere."""

    bins: Bins
    inside: tuple[bool, ...]

    @property
    def source(self) -> Hashable:
        return self.bins.source

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        return np.array(self.inside, float)[self.bins.codes(frame[self.source])]


@dataclass(frozen=True)
class Slope:
    """How far a number lies above `origin` (side 1), below it (-1), or from it either way (0)."""

    source: Hashable
    side: int
    origin: float
    fill: float  # for a missing value
    limits: tuple[float, float]  # infinite, unless the fit pulled wild values in
    note: str

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.limits
        return self.origin if self.side > 0 else low, self.origin if self.side < 0 else high

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        numbers = np.nan_to_num(columns.read_numbers(frame[self.source]), nan=self.fill)
        return (self.side or 1) * (numbers.clip(*self.bounds) - self.origin)


type Shape = Step | Slope


@dataclass(frozen=True)
class Column:
    """Some rows of a column, and all its shapes: in each bin, a level plus a rise times `value`."""

    bins: Bins
    codes: np.ndarray
    value: np.ndarray
    slopes: list[Slope]
    level: np.ndarray  # (shapes, bins): the slopes first, then the tests
    rise: np.ndarray

    def shape(self, place: int) -> Shape:
        if place < len(self.slopes):
            return self.slopes[place]
        bins, inside = self.bins.coarsened(self.level[place] > 0)
        return Step(bins, tuple(inside.tolist()))

    def values(self, place: int) -> np.ndarray:
        return self.level[place, self.codes] + self.rise[place, self.codes] * self.value


def read_columns(frame: pd.DataFrame, covariates: Covariates, target: np.ndarray) -> list[Column]:
    """Labels are tested in sets that are alike in their mean of `target`."""
    found = [
        _numbers(NumberBins.learn(frame[own.source], own.kind, SHARES), frame, own)
        if isinstance(own, NumberEncoder)
        else _labels(LevelBins.learn(frame[own.source]), frame, target)
        for own in covariates.encoders
        if not (isinstance(own, NumberEncoder) and own.kind == "duration")  # SQL has no one form
    ]
    return [column for column in found if len(column.level)]


def _labels(bins: LevelBins, frame: pd.DataFrame, target: np.ndarray) -> Column:
    codes = bins.codes(frame[bins.source])
    counts = np.bincount(codes, minlength=bins.size)
    means = np.bincount(codes, target, bins.size) / counts.clip(1)
    ranks = np.where(counts > 0, means, np.inf).argsort(kind="stable").argsort()
    sets = np.eye(bins.size, dtype=bool)[: len(bins.keys) * (bins.size <= MOST_SINGLED)]
    sets = np.vstack([sets, ranks < np.arange(1, np.count_nonzero(counts))[:, None]])
    # Labels that were not seen go with the larger side.
    sets[:, -1] = sets[:, -1] if counts[-1] else 2 * sets[:, :-1].sum(1) > len(bins.keys)
    tests = np.vstack([sets, ~sets]).astype(float)
    return Column(bins, codes, np.zeros(len(codes)), [], tests, np.zeros_like(tests))


def _numbers(bins: NumberBins, frame: pd.DataFrame, encoder: NumberEncoder) -> Column:
    column, places = frame[bins.source], np.arange(bins.size)
    numbers, codes = columns.read_numbers(column, bins.kind), bins.codes(column)
    if bins.has_missing:  # the model reads a missing value as a usual one
        known = codes[codes < bins.missing]
        places[-1] = np.median(known) if len(known) else 0
    above = places > np.arange(len(bins.cuts))[:, None]
    is_missing = np.eye(bins.size, dtype=bool)[bins.size - bins.has_missing :]
    tests = np.vstack([above, ~above, is_missing, ~is_missing]).astype(float)
    if bins.kind != "number" or len(bins.cuts) < 2:
        return Column(bins, codes, np.zeros(len(codes)), [], tests, np.zeros_like(tests))
    slopes = [*_slopes(bins, numbers, encoder)]
    line = slopes[0]
    if bins.has_missing:
        places[-1] = np.searchsorted(bins.cuts, line.fill, "right")
    rise, level = np.ones((len(slopes), bins.size)), np.zeros((len(slopes), bins.size))
    for row, slope in enumerate(slopes[1:], 1):
        rise[row] = slope.side * ((places > bins.cuts.index(slope.origin)) == (slope.side > 0))
        level[row] = rise[row] * (line.origin - slope.origin)
    unit = encoder.features[0].scale
    level, rise = np.vstack([level / unit, tests]), np.vstack([rise, 0 * tests])
    return Column(bins, codes, line.values(frame) / unit, slopes, level, rise)


def _slopes(bins: NumberBins, numbers: np.ndarray, encoder: NumberEncoder) -> Iterator[Slope]:
    """The line, then hinges that are not merely a test, or the line again."""
    feature = encoder.features[0]
    is_cut = ((numbers < encoder.low) | (numbers > encoder.high)).any()
    low, high = feature.span if is_cut else (-np.inf, np.inf)
    rest = encoder.fill, (low, high), feature.note
    yield Slope(bins.source, 0, float(feature.value_text(0)), *rest)
    for cut in bins.cuts[1:-1]:
        if low < cut < high:
            yield from (Slope(bins.source, side, cut, *rest) for side in (1, -1))
