"""The catalogue of simulated markets: what each action earns and costs, and how it was logged.

Functions take covariates `x`, offer features `c` and a dose `d` in [0, 1]. `x[i]`, `c[k]` and `d`
broadcast against each other, so one formula serves a log and a grid of every action.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

Response = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]


def _base(x: np.ndarray) -> Any:
    return 5 + x[0] + 0.8 * np.sin(1.5 * x[1]) + 0.3 * x[2] ** 2 - 0.5 * x[3]


@dataclass(frozen=True)
class Economy:
    revenue: Response  # the effect on revenue
    cost: Response
    base: Callable[[np.ndarray], Any] = _base
    n_covariates: int = 10
    n_offers: int = 0
    dosed: bool = True
    treated_logit: Callable[[np.ndarray], Any] = lambda x: 0.4 + 0.5 * x[0] - 0.3 * x[3]
    offer_logit: Callable[[np.ndarray, np.ndarray], Any] = lambda x, c: 0.5 * x[0] * c[0]
    on_each_bound: float = 0.0
    noise: float | None = 2.0  # None makes revenue binary


def _bump(d: np.ndarray, centre: Any, width: float) -> Any:
    return np.exp(-0.5 * ((d - centre) / width) ** 2)


def _taste(x: np.ndarray, c: np.ndarray) -> Any:
    return (x[0] + x[4]) * c[0] / 2 + (x[1] - x[5]) * c[1] / 2 + 0.7 * np.tanh(x[2]) * c[2]


def _price(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    return (0.3 + 1.2 * d) * np.exp(0.35 * c[3] + 0.15 * np.tanh(x[0]))


def _flat_price(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    return (0.2 + 0.8 * d) * (1 + 0.3 * np.tanh(x[2]))


def _segments(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    five_way = (x[0] > -0.5) & (x[1] < 0.6) & (x[2] > -0.6) & (x[4] < 0.5) & (x[5] > -0.4)
    return (
        4.0 * five_way * (c[0] > 0) * (d > 0.35)
        + 2.5 * ((x[6] > 0.5) & (x[3] < 0.3)) * (c[1] > 0)
        - 1.5 * (x[7] > 0.8)
        + 0.4 * d
    )


def _rare_base(x: np.ndarray) -> Any:
    return expit(-3.9 + 0.5 * x[0] - 0.3 * x[3])


def _rare(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    lift = 0.35 + 0.6 * np.tanh(x[1]) + 0.5 * np.tanh(x[4]) * c[0] + 0.15 * c[3]
    return expit(-3.9 + 0.5 * x[0] - 0.3 * x[3] + lift) - _rare_base(x)


DEVELOPMENT = {
    "smooth": Economy(
        lambda x, c, d: (1.2 + 0.4 * c[3] + 0.6 * x[6] + _taste(x, c)) * d * (2.6 - 1.8 * d),
        _price,
        n_offers=20,
    ),
    "segments": Economy(_segments, _price, n_offers=8),
    "peaked": Economy(
        lambda x, c, d: (
            (1.6 + 1.2 * np.tanh(x[0] + x[4]))
            * _bump(d, 0.5 + 0.25 * np.tanh(x[1] - 0.5 * x[5]), 0.14)
        ),
        _flat_price,
    ),
    # The rich are shown the dear offers, which therefore look far better than they are.
    "confounded": Economy(
        lambda x, c, d: (
            (0.8 + 1.6 * np.tanh(_taste(x, c)) - 0.4 * x[0] * c[3]) * (2.4 * d**0.5 - 1.2 * d)
        ),
        _price,
        base=lambda x: _base(x) + 1.5 * x[0] + np.abs(x[4]),
        n_offers=30,
        treated_logit=lambda x: 0.4 + 0.9 * x[0] + 0.4 * x[4],
        offer_logit=lambda x, c: 1.2 * x[0] * c[3] + 0.8 * x[4] * c[1] + 0.4 * c[2],
    ),
    "thousand": Economy(
        lambda x, c, d: (
            (0.6 + 0.8 * _taste(x, c) + 0.5 * np.sin(2 * c[0] + c[3])) * 1.3 * (1 - np.exp(-3 * d))
        ),
        _price,
        n_offers=1000,
    ),
    "rare": Economy(
        _rare,
        lambda x, c, d: 0.01 * np.exp(0.3 * c[3]),
        base=_rare_base,
        n_offers=5,
        dosed=False,
        noise=None,
    ),
}

RESERVED = {
    "reserved_a": Economy(
        lambda x, c, d: (
            4
            * np.exp(-((np.tanh(x[1]) - c[0] / 1.5) ** 2) - (np.tanh(x[6]) - c[2] / 1.5) ** 2)
            * expit(12 * (d - 0.3 - 0.3 * (x[4] > 0)))
            - 0.8 * np.maximum(x[3], 0)
        ),
        lambda x, c, d: (0.4 + 1.6 * d**2) * np.exp(0.3 * c[3]) * (1 + 0.5 * (x[5] > 0.5)),
        n_offers=12,
    ),
    "reserved_b": Economy(
        lambda x, c, d: (
            0.25 * _base(x) * np.log1p(4 * d) * (1 + 0.6 * np.sin(x[7] + x[12]))
            - 2.5 * d**2 * (x[9] * x[10] > 0.2)
        ),
        lambda x, c, d: 0.3 + 1.5 * d * np.exp(0.4 * np.tanh(x[0] + x[14])),
        n_covariates=25,
        noise=3.0,
    ),
}


def _direction(x: np.ndarray, k: int) -> Any:
    """A fixed blend of all covariates, with about unit variance."""
    weights = np.random.default_rng(k).normal(size=len(x))
    return np.tensordot(weights / np.linalg.norm(weights), x, 1)


def _dense_waves(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    u = [_direction(x, k) for k in range(4)]
    taste = np.sin(1.5 * u[0]) * c[0] + (np.abs(u[1]) - 0.8) * c[1] + np.tanh(u[2] * u[3])
    return (1.2 + taste) * d * (2.6 - 1.8 * d)


def _dense_dose(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    u = [_direction(x, k) for k in range(4, 8)]
    size = 1.6 + np.cos(1.5 * u[0]) + 0.8 * np.tanh(u[1] ** 2 - 1)
    return size * _bump(d, 0.5 + 0.3 * np.tanh(u[2] * u[3]), 0.2)


def _dense_match(x: np.ndarray, c: np.ndarray, d: np.ndarray) -> Any:
    u = [_direction(x, k) for k in range(8, 12)]
    wish = 1.5 * np.tanh(u[0]), u[1] ** 2 - 1, 1.5 * np.sin(u[2] + u[3])
    return 3.5 * np.exp(-sum((own - c[k]) ** 2 for k, own in enumerate(wish)) / 3)


DENSE = {
    "dense_waves": Economy(_dense_waves, _price, n_covariates=15, n_offers=12),
    "dense_dose": Economy(_dense_dose, _flat_price, n_covariates=15),
    "dense_match": Economy(
        _dense_match,
        lambda x, c, d: 0.8 * np.exp(0.35 * c[3] + 0.15 * np.tanh(x[0])),
        n_covariates=15,
        n_offers=10,
        dosed=False,
    ),
}

SMALL = {
    "simple": Economy(
        lambda x, c, d: 0.6 + 1.5 * np.tanh(x[1]) + 0.5 * x[4],
        lambda x, c, d: 0.5 + 0.15 * np.tanh(x[2]),
        n_covariates=5,
        dosed=False,
    ),
    "dose_peaked": Economy(
        lambda x, c, d: (2 + np.tanh(x[0])) * _bump(d, 0.5 + 0.15 * np.tanh(x[1]), 0.16),
        _flat_price,
        n_covariates=5,
    ),
    "dose_bound": Economy(
        lambda x, c, d: 0.6 + 0.4 * x[4] + (1.4 + 1.8 * np.tanh(x[1])) * d - 0.4 * d**2,
        _flat_price,
        n_covariates=5,
        on_each_bound=0.2,
    ),
    "no_effect": Economy(lambda x, c, d: 0.0, lambda x, c, d: 0.0, n_covariates=5),
    "constant": Economy(lambda x, c, d: 1.0, lambda x, c, d: 0.5, n_covariates=5, dosed=False),
}
