"""The `mixed_additive` surface: many simple terms over forty columns of unlike types."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
from numpy.random import Generator

Term = Callable[[pd.DataFrame], pd.Series]

# Each term's standard deviation in the baseline, the effect and the log odds of treatment.
_TERMS: list[tuple[float, float, float, Term]] = [
    (1.6, 0.0, 0.4, lambda x: x.x1),
    (1.0, 0.0, 0.0, lambda x: (x.x2 - 0.5) ** 2),
    (0.8, 0.0, 0.0, lambda x: x.x3**3 - 2 * x.x3),
    (-1.2, 1.2, -0.3, lambda x: x.x11),
    (0.7, 0.0, 0.0, lambda x: x.x12 - 0.15 * x.x12**2),
    (1.0, 0.0, 0.3, lambda x: x.x21),
    (-0.5, 0.0, 0.0, lambda x: (x.x22 - 3) ** 2),
    (1.3, 0.0, 0.4, lambda x: x.x4 > 0.4),
    (-0.9, 1.0, 0.0, lambda x: x.x13 > 1.3),
    (0.6, 0.0, 0.0, lambda x: x.x23 >= 2),
    (1.1, -0.9, 0.3, lambda x: x.x37.isin(["b", "d"])),
    (0.5, 0.0, 0.0, lambda x: x.x38 == "a"),
    (-0.8, 0.0, -0.2, lambda x: x.x29),
    (1.0, 0.0, 0.0, lambda x: x.x1 * x.x14),
    (0.0, 1.1, 0.0, lambda x: x.x5 * x.x30),
    (0.9, 0.0, 0.3, lambda x: (x.x6 < 0) * x.x24),
    (0.6, 0.6, 0.0, lambda x: (x.x2 > -0.3) * (x.x15 < 1)),
    (0.7, 0.0, 0.0, lambda x: x.x7 * x.x8 * x.x31),
    (0.0, 0.8, 0.0, lambda x: (x.x4 > 0.4) * (x.x25 > 1) * x.x3),
    (-0.6, 0.0, 0.0, lambda x: (x.x39 == "c") * (x.x9 > 0) * x.x16),
]


def draw(rng: Generator, n: int) -> pd.DataFrame:
    """Ten normal, ten skewed, eight count, eight binary and four categorical columns."""
    z = 0.9 * rng.standard_normal((40, n)) + 0.44 * rng.standard_normal((5, n))[np.arange(40) % 5]
    columns = [
        *z[:10],
        *np.exp(0.6 * z[10:20]),
        *rng.poisson(2 * np.exp(0.4 * z[20:28])),
        *(z[28:36] > np.linspace(-0.3, 1.3, 8)[:, None]).astype(int),
        *(
            pd.Categorical.from_codes(np.digitize(row, [-0.8, 0, 0.6, 1.3]), list("caebd"))
            for row in z[36:]
        ),
    ]
    return pd.DataFrame({f"x{j + 1}": column for j, column in enumerate(columns)})


def _terms(x: pd.DataFrame) -> np.ndarray:
    return np.column_stack([term(x).to_numpy(float) for *_, term in _TERMS])


@cache
def _moments() -> tuple[np.ndarray, np.ndarray]:
    reference = _terms(draw(np.random.default_rng(0), 20_000))
    return reference.mean(0), reference.std(0)


def _sum(x: pd.DataFrame, part: int) -> np.ndarray:
    mean, sd = _moments()
    return (_terms(x) - mean) / sd @ np.array([term[part] for term in _TERMS])


def base(x: pd.DataFrame) -> np.ndarray:
    return _sum(x, 0)


def effect(x: pd.DataFrame) -> np.ndarray:
    return 3 + _sum(x, 1)


def logit(x: pd.DataFrame) -> np.ndarray:
    return _sum(x, 2) - 0.6
