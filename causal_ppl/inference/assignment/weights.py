"""Importance weights: how they are clipped, and how far they can be trusted."""

import numpy as np
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

# An action is rare for a subject whose chance of it is below this fraction of its overall share.
FLOOR = 0.02


def clipped(probability: Tensor, share: Tensor | float) -> Tensor:
    """A learned probability, raised to where its action stops being rare."""
    return probability.clamp(min=FLOOR * share)


def effective_size(weights: Tensor) -> float:
    """Kish's effective number of rows."""
    return float(weights.sum() ** 2 / weights.square().sum()) if weights.any() else 0.0


def pareto_k(weights: np.ndarray) -> float:
    """The shape of the weights' tail; above 0.7 their mean is unreliable. NaN with no tail."""
    positive = np.sort(weights[weights > 0])
    if len(positive) < 30:
        return np.nan
    tail = positive[-int(min(len(positive) / 5, 3 * len(positive) ** 0.5)) - 1 :]
    if len(np.unique(tail.astype(np.float32))) < 0.8 * len(tail):
        return np.nan
    return fit_generalized_pareto(torch.from_numpy(tail[tail > tail[0]] - tail[0]))[0]
