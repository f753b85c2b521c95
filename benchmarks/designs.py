"""Simulated studies with censored times, or with an instrument, and each row's true effect.

The censored ones are those of Cui, Kosorok, Sverdrup, Wager and Zhu (2023), and the instrumented
ones those of Athey, Tibshirani and Wager (2019).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, ndtr


class Design(NamedTuple):
    data: pd.DataFrame
    roles: dict
    effect: np.ndarray


def _table(x: np.ndarray, **columns: np.ndarray) -> tuple[pd.DataFrame, dict]:
    data = pd.DataFrame(x).add_prefix("x")
    return data.assign(**columns), {"covariates": list(data), "treatment": "t", "outcome": "y"}


def _lognormal(x: np.ndarray, t: np.ndarray, rng: np.random.Generator) -> tuple:
    low, root, horizon = x[:, 0] < 0.5, np.sqrt(x[:, 1]), 1.5
    place = -1.85 - 0.8 * low + 0.7 * root + 0.2 * x[:, 2] + (0.7 - 0.4 * low - 0.4 * root) * t
    rate = np.exp(-1.75 - 0.5 * root + 0.2 * x[:, 2] + (1.15 + 0.5 * low - 0.3 * root) * t)
    edge = np.log(horizon) - place
    mean = np.exp(place + 0.5) * ndtr(edge - 1) + horizon * ndtr(-edge)
    return rng.lognormal(place), np.sqrt(rng.exponential(1 / rate)), horizon, mean


def _weibull(x: np.ndarray, t: np.ndarray, rng: np.random.Generator) -> tuple:
    rate, horizon = np.exp(x[:, 0] + (x[:, 1] - 0.5) * t), 2.0
    mean = 2 * stats.gamma.cdf(rate * horizon**0.5, 2) / rate**2
    return rng.exponential(1 / rate) ** 2, rng.uniform(0, 3, len(x)), horizon, mean


def _poisson(
    rate: np.ndarray, follow_up: np.ndarray, horizon: int, rng: np.random.Generator
) -> tuple:
    mean = stats.poisson.sf(np.arange(horizon)[:, None], rate).sum(0)
    return rng.poisson(rate), rng.poisson(follow_up), horizon, mean


def _late(x: np.ndarray, t: np.ndarray, rng: np.random.Generator) -> tuple:
    rate = x[:, 1] ** 2 + x[:, 2] + 6 + 2 * (np.sqrt(x[:, 0]) - 0.3) * t
    return _poisson(rate, 12 + np.logaddexp(0, x[:, 2]), 15, rng)


def _early(x: np.ndarray, t: np.ndarray, rng: np.random.Generator) -> tuple:
    rate = x[:, 1] + x[:, 2] + (x[:, 0] - 0.3).clip(0) * t
    return _poisson(rate, 1 + np.logaddexp(0, x[:, 2]), 3, rng)


def _informative(x: np.ndarray, t: np.ndarray, rng: np.random.Generator) -> tuple:
    """Hazards are not proportional, and the treated who would do well are the first to leave."""
    place, horizon = 1.5 * x[:, 0] - x[:, 1] - 0.5 + t * (0.8 * x[:, 0] - 0.1), 2.0
    edge = np.log(horizon) - place
    mean = np.exp(place + 0.5) * ndtr(edge - 1) + horizon * ndtr(-edge)
    leaving = 0.25 * np.exp(t * (3 * x[:, 0] - 1.2) + x[:, 1] - 0.5)
    return rng.lognormal(place), rng.exponential(1 / leaving), horizon, mean


def _censored(times: Callable, rng: np.random.Generator, rows: int, columns: int = 15) -> Design:
    x = rng.random((rows, columns))
    chance = (1 + stats.beta.pdf(x[:, 0], 2, 4)) / 4
    t = rng.binomial(1, expit(x[:, :2]).prod(1) if times is _early else chance)
    event, censoring, horizon, _ = times(x, t, rng)
    data, roles = _table(x, t=t, y=np.minimum(event, censoring), event=1 * (event <= censoring))
    effect = times(x, 1, rng)[3] - times(x, 0, rng)[3]
    return Design(data, roles | {"event": "event", "horizon": horizon}, effect)


def instrumented(
    shape: tuple[bool, int],
    rng: np.random.Generator,
    rows: int,
    columns: int = 10,
    heeded: float = 1.0,
) -> Design:
    """Only the `heeded` share of subjects attend to the offer; the others act as if they had it."""
    (is_additive, width), x = shape, rng.normal(size=(rows, columns))

    def hinge(part: np.ndarray) -> np.ndarray:
        return part.clip(0).sum(1) if is_additive else part.sum(1).clip(0)

    effect, noise, z = hinge(x[:, :width]), rng.normal(size=rows), rng.binomial(1, 2 / 3, rows)
    t = (z | (rng.random(rows) > heeded)) * rng.binomial(1, expit(noise))
    y = (t - 0.5) * effect + 3 * hinge(x[:, width : width + 2]) + noise
    data, roles = _table(x, t=t, y=y, z=z)
    return Design(data, roles | {"instrument": "z"}, effect)


CENSORED = {
    f"type{place}": partial(_censored, times)
    for place, times in enumerate((_lognormal, _weibull, _late, _early), 1)
}
INSTRUMENTED = {
    f"{name} of {width}": partial(instrumented, (is_additive, width))
    for name, is_additive in (("sum of hinges", True), ("hinge of a sum", False))
    for width in (2, 4)
}
informative = partial(_censored, _informative)
