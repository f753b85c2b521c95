"""The scale of a dose, and the cells into which logged doses are grouped."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.features import Feature

FEW_LEVELS = 12
CELLS = 20
NODES = 8
PILE_SHARE = 0.02
WIDEST_CELL = 0.4  # standard deviations
MIN_CELL_ROWS = 10


@dataclass(frozen=True)
class Doses:
    """Cells that cover the logged doses, in standard units.

    A cell of no width is a level, or a pile on a bound. `points` holds the dose that stands for
    each cell, and `nodes` a few quantiles of the doses inside it.
    """

    feature: Feature
    values: Tensor  # `points` in the data's own units
    lower: Tensor
    upper: Tensor
    nodes: Tensor
    shares: Tensor
    median: float

    @classmethod
    def learn(cls, name: Hashable, doses: np.ndarray) -> "Doses":
        ordered = np.sort(doses)
        levels = np.unique(ordered)
        if len(levels) < 2:
            raise ValueError(
                f"Column {name!r} (dose) is always {levels[0]:g}, so there is no dose response to "
                "learn. Leave the dose out."
            )
        if len(levels) <= FEW_LEVELS:
            groups = np.split(ordered, np.searchsorted(ordered, levels[1:]))
            bounds = np.stack([levels, levels])
        else:
            groups, bounds = _continuous_cells(ordered)
        points = np.array([group[len(group) // 2] for group in groups])
        points[0] = np.quantile(groups[0], 0.1, method="nearest")
        points[-1] = np.quantile(groups[-1], 0.9, method="nearest")
        nodes = np.stack([np.quantile(group, (np.arange(NODES) + 0.5) / NODES) for group in groups])
        feature = Feature(str(name), name, float(ordered.mean()), float(ordered.std()))
        lower, upper, inner = (
            (torch.tensor(part) - feature.center) / feature.scale for part in (*bounds, nodes)
        )
        shares = torch.tensor(np.array([len(group) for group in groups]) / len(ordered))
        return cls(
            feature,
            torch.tensor(points),
            lower,
            upper,
            inner,
            shares,
            float(ordered[len(ordered) // 2]),
        )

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
        nearest = self.cell(doses)
        values = doses * self.feature.scale + self.feature.center
        rounded = values.round(decimals=12 - math.ceil(math.log10(float(self.values.abs().max()))))
        return self.values[nearest].where(self.points[nearest] == doses, rounded).numpy()

    def covers(self, doses: Tensor) -> Tensor:
        """Whether each dose is a logged level, or inside the logged range."""
        cell, slack = self.cell(doses), 1e-5
        return (doses >= self.lower.to(doses)[cell] - slack) & (
            doses <= self.upper.to(doses)[cell] + slack
        )

    def cell(self, doses: Tensor) -> Tensor:
        edges = (self.upper[:-1] + self.lower[1:]) / 2
        # A pile shares its edge with its neighbour, and keeps the doses that lie exactly on it.
        piled = (self.lower == self.upper).double()
        edges = edges + 1e-6 * (piled[:-1] - piled[1:])
        return torch.bucketize(doses.contiguous(), edges.to(doses))


def _with_narrow_cells(doses: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Split cells that span a thin tail, which a few quantiles could not describe."""
    if not len(doses):
        return cuts
    width, bounds = WIDEST_CELL * doses.std(), [0]
    for stop in [*cuts, len(doses)]:
        while len(bounds) < 2 * CELLS:
            cut = np.searchsorted(doses, doses[bounds[-1]] + width, side="right")
            if min(cut - bounds[-1], stop - cut) < MIN_CELL_ROWS:
                break
            bounds.append(int(cut))
        bounds.append(stop)
    return np.array(bounds[1:-1], dtype=int)


def _continuous_cells(ordered: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    low, high = ordered[0], ordered[-1]
    enough = max(3, PILE_SHARE * len(ordered))
    bottom, top = (ordered[ordered == bound] for bound in (low, high))
    bottom, top = (pile if len(pile) >= enough else pile[:0] for pile in (bottom, top))
    inner = ordered[len(bottom) : len(ordered) - len(top)]
    cells = int(np.clip(len(inner) // 20, 4, CELLS))
    cuts = np.unique(np.searchsorted(inner, inner[np.arange(1, cells) * len(inner) // cells]))
    cuts = _with_narrow_cells(inner, cuts[cuts > 0])
    edges = [low, *(inner[cuts - 1] + inner[cuts]) / 2, high]
    groups = [bottom, *np.split(inner, cuts), top]
    bounds = np.array([[low, *edges[:-1], high], [low, *edges[1:], high]])
    filled = [len(group) > 0 for group in groups]
    return [group for group in groups if len(group)], bounds[:, filled]
