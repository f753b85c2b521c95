"""The ensemble's effect, projected on a few parts, with the uncertainty that it carries over."""

from dataclasses import dataclass

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.frames.shapes import Shape
from causal_ppl.inference.ensemble.mixture import Mixture

KEPT = 0.5  # of a part's size, in the same direction, for a program to count as having it


@dataclass(frozen=True)
class Summary:
    """Weighted products of shapes. The first is empty, for the constant."""

    parts: tuple[tuple[Shape, ...], ...]
    estimate: np.ndarray
    sd: np.ndarray
    stability: np.ndarray
    fidelity: float
    spread: float  # the sd of the effect between rows


def hat_matrix(design: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """What takes a value for each row to its weighted least-squares coefficients."""
    root = np.sqrt(weight)
    sizes = np.linalg.norm(design * root[:, None], axis=0)
    return np.linalg.pinv(design * root[:, None] / sizes) * root / sizes[:, None]


def uncertainty(mixture: Mixture, sides: list[Log], hat: np.ndarray) -> tuple[np.ndarray, ...]:
    """The sd and the stability of each row of `hat` times the effects."""
    inputs, rows = [side.inputs() for side in sides], sides[0].weight.new_tensor(hat)
    means, weights = mixture.each(inputs)
    own = means @ rows.T
    variance = sum(shares @ gaps**2 for gaps, shares in mixture.deviations(own, weights))
    for fit, weight in zip(mixture.fits, mixture.weights, strict=True):
        derivatives, covariance = mixture.sensitivities(fit, inputs)
        moved = derivatives @ rows.T
        variance += weight * (covariance @ moved * moved).sum(0).clamp(min=0)
        for sd, cells in mixture.further_errors(fit, inputs):
            cell = cells.unique(return_inverse=True)[1]
            shared = torch.stack([torch.bincount(cell, row * sd) for row in rows])
            variance += weight * shared.square().sum(1)
    estimate = weights @ own
    stability = weights @ (own * estimate >= KEPT * estimate**2).to(weights)
    sd = torch.as_tensor(variance * mixture.variance_factor).sqrt()
    return sd.cpu().numpy(), stability.cpu().numpy().round(6)
