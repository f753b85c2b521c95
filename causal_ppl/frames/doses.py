"""The scale of a dose, and the bins into which logged doses are grouped."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import MIN_GROUP, between, blurred, outer_bounds
from causal_ppl.frames.features import Feature

FEW_LEVELS = 12
BINS = 20
NODES = 8
POINT_MASS_SHARE = 0.02
WIDEST_BIN = 0.4  # standard deviations
MIN_BIN_ROWS = 10


@dataclass(frozen=True)
class Doses:
    """Bins that cover the logged doses, in standard units.

    A bin of no width is a level, or a point mass on a bound. `points` holds the dose that stands
    for each bin, and `nodes` a few quantiles of the doses inside it.
    """

    feature: Feature
    values: Tensor  # `points` in the data's own units
    lower: Tensor
    upper: Tensor
    nodes: Tensor
    shares: Tensor
    median: float

    @classmethod
    def learn(cls, name: Hashable, doses: np.ndarray) -> Doses:
        ordered = np.sort(doses)
        levels, counts = np.unique(ordered, return_counts=True)
        if len(levels) < 2:
            raise ValueError(
                f"Column {name!r} (dose) is always {levels[0]:g}, so there is no dose response to "
                "learn. Leave the dose out."
            )
        if len(levels) <= FEW_LEVELS:
            points = np.where(counts >= MIN_GROUP, levels, _rounded_apart(levels))
            bounds, nodes = np.stack([points, points]), points[:, None].repeat(NODES, 1)
            median = points.repeat(counts)[len(ordered) // 2]
        else:
            counts, bounds = _continuous_bins(ordered)
            starts, ranks = counts.cumsum() - counts, np.full(len(counts), 0.5)
            ranks[[0, -1]] = 0.1, 0.9
            points = blurred(ordered, starts + (ranks * counts).astype(int)).clip(*bounds)
            inner = counts[:, None] * (np.arange(NODES) + 0.5) / NODES
            nodes = blurred(ordered, starts[:, None] + inner.astype(int))
            median = blurred(ordered, len(ordered) // 2)
            if (levels % 1 == 0).all():
                points, median = points.round(), median.round()
        feature = Feature(str(name), name, float(ordered.mean()), float(ordered.std()))
        lower, upper, inside = (
            (torch.tensor(part) - feature.center) / feature.scale for part in (*bounds, nodes)
        )
        shares = torch.tensor(counts / len(ordered))
        return cls(feature, torch.tensor(points), lower, upper, inside, shares, float(median))

    @property
    def points(self) -> Tensor:
        return self.encode(self.values)

    @property
    def discrete(self) -> bool:
        return bool((self.lower == self.upper).all())

    def encode(self, doses: Any) -> Tensor:
        values = (
            doses.double() if isinstance(doses, Tensor) else torch.tensor(np.array(doses, float))
        )
        return (values - self.feature.center) / self.feature.scale

    def decode(self, doses: Tensor) -> np.ndarray:
        """Doses in their own units, with a logged level coming back exactly."""
        doses = doses.cpu()
        nearest = self.bin_of(doses)
        values = doses * self.feature.scale + self.feature.center
        rounded = values.round(decimals=12 - math.ceil(math.log10(float(self.values.abs().max()))))
        return self.values[nearest].where(self.points[nearest] == doses, rounded).numpy()

    @property
    def sizes(self) -> Tensor:
        """What turns a density in the data's units into each bin's probability."""
        width = (self.upper - self.lower) * self.feature.scale
        return width.where(width > 0, 1.0)

    @property
    def uniform_shares(self) -> Tensor:
        """Each bin's chance if doses are drawn evenly, apart from any point masses."""
        width = self.upper - self.lower
        if self.discrete:
            return torch.full_like(width, 1 / len(width))
        spread = width / width.sum() * self.shares[width > 0].sum()
        return spread.where(width > 0, self.shares)

    def width_at(self, dose: float) -> float:
        return float((self.upper - self.lower)[self.bin_of(self.lower.new_tensor(dose))])

    def covers(self, doses: Tensor) -> Tensor:
        """Whether each dose is a logged level, or inside the logged range."""
        place, slack = self.bin_of(doses), 1e-5
        return (doses >= self.lower.to(doses)[place] - slack) & (
            doses <= self.upper.to(doses)[place] + slack
        )

    def bin_of(self, doses: Tensor) -> Tensor:
        edges = (self.upper[:-1] + self.lower[1:]) / 2
        # A point mass shares an edge with its neighbour, and keeps the doses exactly on it.
        masses = (self.lower == self.upper).double()
        edges = edges + 1e-6 * (masses[:-1] - masses[1:])
        return torch.bucketize(doses.contiguous(), edges.to(doses))


def _with_narrow_bins(doses: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Split bins that span a thin tail, which a few quantiles could not describe."""
    if not len(doses):
        return cuts
    width, bounds = WIDEST_BIN * doses.std(), [0]
    for stop in [*cuts, len(doses)]:
        while len(bounds) < 2 * BINS:
            cut = np.searchsorted(doses, doses[bounds[-1]] + width, side="right")
            if min(cut - bounds[-1], stop - cut) < MIN_BIN_ROWS:
                break
            bounds.append(int(cut))
        bounds.append(stop)
    return np.array(bounds[1:-1], dtype=int)


def _rounded_apart(levels: np.ndarray) -> np.ndarray:
    """Each level, with no more digits than keep it apart from its neighbours."""
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    step = 10 ** np.floor(np.log10(np.minimum(gaps[:-1], gaps[1:]) / 4))
    return np.round(levels / step) * step


def _continuous_bins(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many doses each bin holds, and the bins' lower and upper ends."""
    enough = max(MIN_GROUP, POINT_MASS_SHARE * len(ordered))
    on_ends = ((ordered == end).sum() for end in ordered[[0, -1]])
    bottom, top = (count * (count >= enough) for count in on_ends)
    inner = ordered[bottom : len(ordered) - top]
    bins = int(np.clip(len(inner) // 20, 4, BINS))
    cuts = np.unique(np.searchsorted(inner, inner[np.arange(1, bins) * len(inner) // bins]))
    cuts = _with_narrow_bins(inner, cuts[np.diff(cuts, prepend=0) >= MIN_GROUP])
    low, high = outer_bounds(ordered)
    centre, spread = ordered.mean(), ordered.std()
    gaps = ((inner[side] - centre) / spread for side in (cuts - 1, cuts))
    edges = [low, *(centre + spread * between(*gaps)), high]
    counts = np.array([bottom, *np.diff(cuts, prepend=0, append=len(inner)), top])
    bounds = np.array([[low, *edges[:-1], high], [low, *edges[1:], high]])
    return counts[counts > 0], bounds[:, counts > 0]
