"""The catalogue of simulated studies: covariates, assignment, true mean and noise of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from . import _mixed

Function = Callable[[pd.DataFrame], Any]
Mean = Callable[[pd.DataFrame, np.ndarray], Any]
Assign = Callable[[Generator, pd.DataFrame], np.ndarray]
Noise = Callable[[Generator, pd.DataFrame, np.ndarray, np.ndarray], Any]

ARMS = ("none", "letter", "call", "visit")
N_CLUSTERS = 40


def correlated(rng: Generator, n: int, p: int, rho: float = 0.3) -> np.ndarray:
    """Standard normal columns whose correlation decays with their distance."""
    lags = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    return rng.standard_normal((n, p)) @ np.linalg.cholesky(rho**lags).T


def _frame(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"x{j + 1}" for j in range(values.shape[1])])


def _ten_columns(rng: Generator, n: int) -> pd.DataFrame:
    """Six normal columns, a uniform one, a skewed one and two flags."""
    x = _frame(correlated(rng, n, 10))
    return x.assign(
        x7=rng.uniform(-2, 2, n),
        x8=np.exp(0.5 * x.x8),
        x9=(x.x9 > 0).astype(int),
        x10=(x.x10 > 0.5).astype(int),
    )


def _normal(sd: float) -> Noise:
    return lambda rng, x, t, mean: rng.normal(mean, sd)


@dataclass(frozen=True)
class Surface:
    mean: Mean
    assign: Assign
    noise: Noise = _normal(1.0)  # noqa: RUF009
    draw: Callable[[Generator, int], pd.DataFrame] = _ten_columns
    n: int = 2000
    arms: tuple[Any, ...] | None = (0, 1)  # the control first; None for a dose


def _additive(base: Function, effect: Function) -> Mean:
    return lambda x, t: base(x) + t * effect(x)


def _logistic(logit: Function) -> Assign:
    return lambda rng, x: rng.binomial(1, expit(logit(x)))


def _index(x: pd.DataFrame, *weights: float) -> np.ndarray:
    """A unit-length combination of the leading columns."""
    return x[[f"x{j + 1}" for j in range(len(weights))]].to_numpy(float) @ (
        np.array(weights) / np.linalg.norm(weights)
    )


def _base(x: pd.DataFrame) -> Any:
    return x.x1 + 0.8 * np.sin(1.5 * x.x2) + 0.4 * x.x3**2 - 0.5 * x.x4 + np.log(x.x8) + 0.7 * x.x9


_CONFOUNDED = _logistic(lambda x: 0.6 * x.x1 - 0.4 * x.x4 + 0.4 * np.tanh(x.x2) + 0.4 * x.x9 - 0.2)
_WEAK = np.cos(np.arange(50) * 2.4) + 0.4


def _hospital(x: pd.DataFrame, t: np.ndarray) -> Any:
    severity = np.maximum(_index(x, 1, 1, 0, 1), 0)
    untreated = 3 - 1.5 * severity + np.abs(x.x7) + 0.6 * x.x5 * x.x9
    return untreated + t * (np.minimum(2 * severity, 1.5 + x.x10) - 0.6 * np.maximum(x.x3, 0))


def _in_clusters(rng: Generator, n: int) -> pd.DataFrame:
    sizes = rng.dirichlet(np.full(N_CLUSTERS, 8.0))
    cluster = rng.choice(N_CLUSTERS, n, p=sizes)
    # x6 describes the cluster, so a flexible model can use it to memorise cluster noise.
    return _ten_columns(rng, n).assign(x6=rng.standard_normal(N_CLUSTERS)[cluster], cluster=cluster)


def _by_cluster(rng: Generator, x: pd.DataFrame) -> np.ndarray:
    return rng.permutation(np.arange(N_CLUSTERS) % 2)[x.cluster]


def _cluster_noise(rng: Generator, x: pd.DataFrame, t: np.ndarray, mean: np.ndarray) -> Any:
    return rng.normal(mean + rng.normal(0, 0.6, N_CLUSTERS)[x.cluster])


def _buys(x: pd.DataFrame) -> Any:
    return expit(-4.8 + 0.5 * x.x1 + 0.3 * x.x9)


def _spend_noise(rng: Generator, x: pd.DataFrame, t: np.ndarray, mean: np.ndarray) -> Any:
    return rng.binomial(1, _buys(x)) * mean / _buys(x) * rng.lognormal(-0.5, 1, len(x))


def _beta_dose(logit: Function, concentration: float, top: float = 1.0) -> Assign:
    def assign(rng: Generator, x: pd.DataFrame) -> np.ndarray:
        centre = expit(logit(x))
        return top * rng.beta(1 + concentration * centre, 1 + concentration * (1 - centre))

    return assign


def _several_arms(x: pd.DataFrame, t: np.ndarray) -> Any:
    shared = 0.8 + 0.7 * np.tanh(x.x1 + x.x5)
    effects = [0 * shared, 0.5 * shared, shared + 0.8 * x.x10, 1.3 * shared - 0.5 * x.x3]
    return _base(x) + np.select([t == arm for arm in ARMS], effects)


def _choose_arm(rng: Generator, x: pd.DataFrame) -> np.ndarray:
    logits = np.column_stack([np.full(len(x), 0.3), 0.5 * x.x1, 0.5 * x.x9 - 0.4 * x.x4, x.x3 / 2])
    return np.array(ARMS)[(logits + rng.gumbel(size=logits.shape)).argmax(1)]


DEVELOPMENT = {
    "smooth": Surface(
        _additive(
            lambda x: (
                2 * np.sin(_index(x, 1, -1, 1, 0, 1)) + 0.5 * _index(x, 1, 1, 0, -1, 0, 1) ** 2
            ),
            lambda x: 1 + 1.5 * np.tanh(1.2 * _index(x, 1, 1, -1, 1, 0, -1)),
        ),
        _CONFOUNDED,
    ),
    "segments": Surface(
        _additive(
            lambda x: 2.0 * (x.x1 > 0.3) - 1.5 * (x.x4 > -0.5) * x.x9 + 1.2 * (x.x7.abs() > 1),
            lambda x: 2.0 * ((x.x1 > 0) & (x.x3 < 0.6)) - 1.5 * ((x.x7 > 0.5) & (x.x9 == 1)) + 0.3,
        ),
        _logistic(lambda x: 1.2 * (x.x1 > 0.3) - 0.8 * (x.x4 > -0.5) + 0.3 * x.x9),
    ),
    "interactions": Surface(
        _additive(
            lambda x: x.x1 * x.x2 + 0.7 * x.x3 * x.x7 + x.x4 * (2 * x.x9 - 1) + 0.8 * x.x1,
            lambda x: 0.5 + 0.7 * x.x1 * x.x5 + x.x2 * x.x9 - 0.6 * x.x3 * x.x7 * x.x10,
        ),
        _logistic(lambda x: 0.5 * x.x1 + 0.4 * x.x1 * x.x2 - 0.3 * x.x4),
    ),
    "weak_confounders": Surface(
        _additive(lambda x: 1.5 * _index(x, *_WEAK), lambda x: 1 + 0.5 * _index(x, *_WEAK[5:25])),
        _logistic(lambda x: 0.8 * _index(x, *_WEAK)),
        draw=lambda rng, n: _frame(correlated(rng, n, 50)),
    ),
    "constant": Surface(_additive(_base, lambda x: 1.0), _CONFOUNDED),
    "no_effect": Surface(lambda x, t: _base(x) + 0.6 * x.x1 * x.x5, _CONFOUNDED),
    "heavy_tails": Surface(
        _additive(_base, lambda x: 1 + 0.8 * x.x2 + 1.0 * (x.x5 > 0.5)),
        _CONFOUNDED,
        lambda rng, x, t, mean: mean + rng.standard_t(2.5, len(x)),
    ),
    "unequal_noise": Surface(
        _additive(_base, lambda x: np.logaddexp(0, 2 * x.x1) - 0.8 * x.x10),
        _CONFOUNDED,
        lambda rng, x, t, mean: rng.normal(mean, (0.5 + t) * np.exp(0.4 * x.x3)),
    ),
    "binary": Surface(
        lambda x, t: expit(0.7 * _base(x) - 1.2 + t * (0.6 + 0.9 * x.x5 - 0.8 * x.x10)),
        _CONFOUNDED,
        lambda rng, x, t, mean: rng.binomial(1, mean),
    ),
    "poor_overlap": Surface(
        _additive(_base, lambda x: 1 + 0.6 * x.x1 + 0.7 * np.cos(1.5 * x.x3)),
        _logistic(lambda x: 2 * x.x1 - 1.2 * x.x4 + x.x9 - 0.5),
    ),
    "unbalanced": Surface(
        _additive(_base, lambda x: 1 + 2 * expit(3 * x.x2) * x.x9 + 0.4 * x.x7),
        _logistic(lambda x: -2.7 + 0.6 * x.x1 - 0.4 * x.x4),
    ),
    "few_rows": Surface(
        _additive(_base, lambda x: 1 + 0.8 * x.x1 - 1.0 * x.x9), _CONFOUNDED, n=200
    ),
    "mixed_additive": Surface(
        _additive(_mixed.base, _mixed.effect), _logistic(_mixed.logit), draw=_mixed.draw, n=4000
    ),
    "bump": Surface(
        _additive(
            lambda x: 1.5 * np.sin(2.5 * x.x7) + np.hypot(x.x1, x.x4) + 0.6 * x.x2,
            lambda x: 3 * np.exp(-((x.x1 - 0.4) ** 2 + (x.x5 + 0.3) ** 2) / 1.5) - 0.5,
        ),
        _logistic(lambda x: 0.7 * np.sin(2.5 * x.x7) + 0.5 * x.x2),
    ),
    "multiplicative": Surface(
        lambda x, t: (
            np.exp(
                1 + 0.3 * x.x1 - 0.2 * x.x4 + 0.3 * x.x9 + t * (0.25 + 0.25 * np.tanh(x.x2 - x.x6))
            )
            + x.x8 / (1 + x.x3**2)
        ),
        _CONFOUNDED,
        lambda rng, x, t, mean: rng.gamma(8, mean / 8),
    ),
    "hospital": Surface(_hospital, _logistic(lambda x: _index(x, 1, 1, 0, 1) - 0.3)),
    "oblique_step": Surface(
        _additive(
            lambda x: np.maximum(x.x1, x.x4) + np.floor(x.x7) / 2 + np.sin(x.x2 * x.x3) + x.x11,
            lambda x: 1.5 * (x.x2 + x.x7 / 2 > x.x12) + 0.7 * np.sin(2 * x.x1) * x.x9,
        ),
        _logistic(lambda x: 0.6 * np.maximum(x.x1, x.x4) + 0.5 * x.x11 - 0.5),
        draw=lambda rng, n: _ten_columns(rng, n).join(
            _frame(correlated(rng, n, 20, 0.8)).iloc[:, 10:]
        ),
    ),
}

RESERVED = {
    "reserved_a": Surface(
        _additive(
            lambda x: np.log1p(x.x8) * x.x1 + np.abs(x.x2 - x.x3) + np.cos(x.x7),
            lambda x: np.minimum(x.x1, x.x5) + 1.5 / (1 + x.x8) + 0.5 * x.x10,
        ),
        _logistic(lambda x: 0.5 * x.x1 - 0.5 * np.abs(x.x2 - x.x3) + 0.4),
    ),
    "reserved_b": Surface(
        _additive(
            lambda x: 2 * np.tanh(x.x1 + x.x2 * x.x9) + (x.x4 > 1) - 0.3 * x.x6**2,
            lambda x: 2 * (np.abs(x.x7) < 0.8) * (1 - 0.6 * x.x10) + 0.3 * x.x3,
        ),
        _logistic(lambda x: 0.7 * (x.x4 > 1) + 0.5 * x.x1 - 0.6),
    ),
    "reserved_c": Surface(
        _additive(
            lambda x: np.sqrt(1 + x.x1**2 + x.x2**2) + x.x3 * np.sin(x.x7),
            lambda x: 3 * expit(2 * x.x1) * expit(2 * x.x4 - x.x6) - 0.2 * x.x8,
        ),
        _logistic(lambda x: 0.6 * x.x4 + 0.3 * x.x3 * np.sin(x.x7)),
    ),
}

OTHERS = {
    "clusters": Surface(
        _additive(lambda x: _base(x) + 0.4 * x.x6, lambda x: 1 + 0.5 * x.x2),
        _by_cluster,
        _cluster_noise,
        _in_clusters,
    ),
    "clusters_no_effect": Surface(
        lambda x, t: _base(x) + 0.4 * x.x6, _by_cluster, _cluster_noise, _in_clusters
    ),
    "spend_no_effect": Surface(
        lambda x, t: _buys(x) * 80 * np.sqrt(x.x8), _CONFOUNDED, _spend_noise, n=20_000
    ),
    "counts": Surface(
        lambda x, t: np.exp(0.7 + 0.3 * _base(x).clip(upper=5) + t * (0.3 + 0.3 * np.tanh(x.x2))),
        _CONFOUNDED,
        lambda rng, x, t, mean: rng.negative_binomial(2, 2 / (2 + mean)),
    ),
    "dose_peaked": Surface(
        lambda x, t: (
            _base(x) + (2.5 + x.x9) * np.exp(-0.5 * ((t - 0.5 - 0.15 * np.tanh(x.x2)) / 0.18) ** 2)
        ),
        _beta_dose(lambda x: 0.7 * x.x1 - 0.4 * x.x4, 1.5),
        arms=None,
    ),
    "dose_saturating": Surface(
        lambda x, t: _base(x) + (4 + 1.5 * np.tanh(x.x5)) * t / (t + 20 * np.exp(0.4 * x.x1)),
        _beta_dose(lambda x: 0.5 * x.x1 + 0.5 * x.x9 - 1, 1.5, top=100),
        arms=None,
    ),
    "dose_confounded": Surface(
        lambda x, t: 1.5 * _base(x) - 0.3 * t * (1 + 0.5 * x.x3) + 0.8 * np.sin(0.6 * t),
        _beta_dose(lambda x: 0.8 * (_base(x) - 0.75), 6, top=10),
        arms=None,
    ),
    "several_arms": Surface(_several_arms, _choose_arm, arms=ARMS),
}
