"""The posterior of each cluster's Normal intercept, given the rest of a program."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NEWTON_STEPS, LARGEST_STEP = 6, 1.5
_points, _masses = np.polynomial.hermite_e.hermegauss(7)
POINTS, MASSES = torch.tensor(_points), torch.tensor(_masses / _masses.sum())


def by_cluster(values: Tensor, cluster: Tensor) -> Tensor:
    """Sums over the last dimension."""
    zeros = values.new_zeros(*values.shape[:-1], int(cluster.max()) + 1)
    return zeros.index_add(-1, cluster, values)


class Intercepts(NamedTuple):
    """Gauss-Hermite points about each cluster's mode, shaped (points, clusters)."""

    points: Tensor
    masses: Tensor
    gain: Tensor  # what integrating out each intercept adds to its rows' log likelihood

    @classmethod
    def of(
        cls,
        value: Tensor,
        cluster: Tensor,
        variance: float,
        score: Callable[[Tensor], tuple[Tensor, Tensor]],
        heights: Callable[[Tensor], Tensor],
    ) -> Intercepts:
        """`score` and `heights` give each row's score, information and log likelihood at values."""
        mode = by_cluster(torch.zeros_like(value), cluster)
        for _ in range(NEWTON_STEPS):
            total, mass = (by_cluster(s, cluster) for s in score(value.detach() + mode[cluster]))
            precision = mass + 1 / variance
            mode = mode + ((total - mode / variance) / precision).clamp(-LARGEST_STEP, LARGEST_STEP)
        unit, masses = (part.to(value)[:, None] for part in (POINTS, MASSES))
        points = mode + unit * precision.rsqrt()
        gains = by_cluster(heights(value + points[:, cluster]) - heights(value), cluster)
        logs = gains + masses.log() + (unit**2 - points**2 / variance) / 2
        gain = logs.logsumexp(0) - (precision.log() + math.log(variance)) / 2
        return cls(points, logs.softmax(0), gain)

    @property
    def moments(self) -> tuple[Tensor, Tensor]:
        mean = (self.masses * self.points).sum(0)
        return mean, (self.masses * (self.points - mean) ** 2).sum(0)
