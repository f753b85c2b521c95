"""Smooth functions of doses and candidates, scaled so that each has a unit Normal weight.

Together they stand for the ways in which an outcome model may be wrong about an action.
"""

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import MOST_TRAITS, Log

# How many waves, and the length scale of the model's error in `dose_places`. Its mean curve has
# steps and kinks that may be false. What differs between subjects averages to something smoother.
FINE, COARSE = (32, 0.15), (12, 0.5)
QUANTILES = np.array([0, 0.04, 0.15, 0.35, 0.65, 0.85, 0.96, 1])


def dose_places(doses: Doses, log: Log) -> np.ndarray:
    """Each dose's place from 0 to 1: halfway between its place in the range and its quantile.

    The first alone would squeeze the bulk of skewed doses, and the second their sparse ends.
    """
    smooth = (doses.lower < doses.upper) | doses.discrete
    shares = (doses.shares[smooth] / doses.shares[smooth].sum()).numpy()
    nodes, count = doses.nodes[smooth].numpy(), doses.nodes.shape[1]
    ranks = (shares.cumsum() - shares)[:, None] + shares[:, None] * (np.arange(count) + 0.5) / count
    # Equal nodes, as of whole-number doses, share their mean rank.
    points, place = np.unique(nodes, return_inverse=True)
    ranks = np.bincount(place.ravel(), ranks.ravel()) / np.bincount(place.ravel())
    dose, ends = log.dose.cpu().numpy(), [doses.lower[0], doses.upper[-1]]
    linear = np.interp(dose, ends, [0, 1])
    # Through a few quantiles only: chance gaps between doses would make a smooth response rough.
    knots, first = np.unique(np.interp(QUANTILES, ranks, points), return_index=True)
    if len(knots) < 2:
        return linear
    return (PchipInterpolator(knots, QUANTILES[first])(dose.clip(knots[0], knots[-1])) + linear) / 2


def _waves(position: np.ndarray, count: int, length: float, span: float) -> np.ndarray:
    """Cosines over `span` about zero, with the spectrum of a Matérn 3/2 process of variance one."""
    frequency = np.arange(count) * np.pi / span
    sizes = 1 / (1 + (frequency * length) ** 2 / 3)
    sizes[0] /= 2**0.5
    distinct, place = np.unique(position, return_inverse=True)  # a plan has few doses
    waves = np.cos(np.outer(distinct + span / 2, frequency)) * sizes
    return (waves * (2 / (sizes @ sizes)) ** 0.5)[place]


def point_masses(doses: Doses, log: Log) -> np.ndarray:
    masses = (doses.lower == doses.upper).nonzero()[:, 0][: 0 if doses.discrete else None]
    return (doses.bin_of(log.dose.cpu())[:, None] == masses).numpy()


def absolute(doses: Doses | None, log: Log) -> np.ndarray:
    """Functions of the action itself; zero for controls."""
    parts = [np.empty((len(log), 0))]
    if doses is not None:
        parts.append(_waves(dose_places(doses, log) - 0.5, *FINE, 1.5))
        parts.append(point_masses(doses, log))
    traits = log.options[:, 2:][:, (log.options[:, 2:] != 0).sum(0) > 1][:, -MOST_TRAITS:]
    parts.append(traits[log.option].cpu().numpy() / max(traits.shape[1], 1) ** 0.5)
    return np.column_stack(parts) * log.treated.cpu().numpy()[:, None]


def coarse(doses: Doses | None, log: Log) -> np.ndarray:
    if doses is None:
        return np.ones((len(log), 1))
    return _waves(dose_places(doses, log) - 0.5, *COARSE, 1.5)


def proportional(doses: Doses | None, log: Log, gains: np.ndarray) -> np.ndarray:
    """Errors in proportion to the gains that the model claims, by a factor that the dose moves."""
    return _crossed(gains, coarse(doses, log)) * log.treated.cpu().numpy()[:, None]


def _crossed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def relative(doses: Doses | None, log: Log, planned: Log) -> np.ndarray:
    """Functions of how far each row's action is from its planned one.

    A plan seeks out the actions whose gain the model overrates, so the error peaks at no distance.
    """
    near = gap = np.ones((len(log), 1))
    if len(log.options) > 2:
        options, sample = log.options[:, 2:], log.options[1:200, 2:]
        usual = torch.pdist(sample).median().clamp(min=1e-9)
        distance = ((options[log.option] - options[planned.option]).norm(dim=1) / usual).cpu()
        near = np.exp(-np.outer(distance.numpy(), [0.0, 1.0, 3.0])) / 3**0.5
    if doses is not None:
        gap = _waves(dose_places(doses, log) - dose_places(doses, planned), *COARSE, 2.5)
    both = (log.treated & planned.treated).cpu().numpy()
    return _crossed(near, gap) * both[:, None]
