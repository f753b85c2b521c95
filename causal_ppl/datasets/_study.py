"""Simulated studies whose true effects are known."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from ._surfaces import DEVELOPMENT, OTHERS, RESERVED

SURFACES = tuple(DEVELOPMENT)
RESERVED_SURFACES = tuple(RESERVED)
_ALL = DEVELOPMENT | RESERVED | OTHERS


@dataclass(frozen=True, eq=False)
class Study:
    """Rows drawn from a named surface, with the truth behind them."""

    surface: str
    data: pd.DataFrame
    covariates: list[str]
    treatment: str = "treatment"
    outcome: str = "outcome"
    cluster: str | None = None
    control: Any = None

    @property
    def roles(self) -> dict[str, Any]:
        """The keyword arguments that tell an estimator which column is which."""
        names = ("treatment", "outcome", "covariates", "cluster", "control")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def arms(self) -> tuple[Any, ...] | None:
        """The arms' labels, the control first; None where the treatment is a dose."""
        return _ALL[self.surface].arms

    @property
    def effect(self) -> np.ndarray | None:
        """Each row's true conditional mean effect; None unless there are two arms."""
        if self.arms != (0, 1):
            return None
        return self.mean(self.data, 1) - self.mean(self.data, 0)

    @property
    def average_effect(self) -> float | dict[str, float] | None:
        """The population's average effect: by arm for several arms, None for a dose."""
        if self.arms is None:
            return None
        effects = _population_effects(self.surface)
        return effects[0] if len(effects) == 1 else dict(zip(self.arms[1:], effects, strict=True))

    def mean(self, data: pd.DataFrame, treatment: Any) -> np.ndarray:
        """The true expected outcome of any rows under one label or dose, or one per row."""
        given = np.broadcast_to(np.asarray(treatment), len(data))
        if self.arms is not None and not np.isin(given, self.arms).all():
            raise ValueError(f"The treatment must be one of {list(self.arms)}.")
        return np.asarray(_ALL[self.surface].mean(data, given), dtype=float)


@cache
def _population_effects(name: str) -> list[float]:
    """Monte Carlo over a million rows: the error is a thousandth of the effect's spread."""
    surface, rng, n = _ALL[name], np.random.default_rng(2**31), 50_000
    arms = surface.arms or ()
    batches = (surface.draw(rng, n) for _ in range(20))
    means = [[np.mean(surface.mean(x, np.full(n, arm))) for arm in arms] for x in batches]
    control, *others = np.mean(means, axis=0)
    return [float(mean - control) for mean in others]


def make_study(
    surface: str, n: int | None = None, *, n_covariates: int | None = None, random_state: int = 0
) -> Study:
    """Draw a study from a named surface.

    The name fixes the surface and `random_state` draws the rows. `n` defaults to the surface's
    own size, mostly 2,000. `n_covariates` pads the covariates to that number with noise.

    >>> study = make_study("segments")
    >>> study.effect.shape
    (2000,)
    """
    if surface not in _ALL:
        raise ValueError(f"Unknown surface {surface!r}. Choose from {list(_ALL)}.")
    spec, rng = _ALL[surface], np.random.default_rng(random_state)
    x = spec.draw(rng, spec.n if n is None else n)
    treatment = np.asarray(spec.assign(rng, x))
    outcome = spec.noise(rng, x, treatment, np.asarray(spec.mean(x, treatment), dtype=float))

    covariates = [name for name in x if name != "cluster"]
    if n_covariates is not None and n_covariates < len(covariates):
        raise ValueError(f"{surface!r} needs n_covariates of at least {len(covariates)}.")
    # Drawn last, so that padding leaves every other column as it was.
    padding = [f"x{j + 1}" for j in range(len(covariates), n_covariates or 0)]
    x = x.join(pd.DataFrame(rng.standard_normal((len(x), len(padding))), columns=padding))
    return Study(
        surface,
        pd.concat([x, pd.DataFrame({"treatment": treatment, "outcome": outcome})], axis=1),
        covariates + padding,
        cluster="cluster" if "cluster" in x else None,
        control=spec.arms[0] if spec.arms and len(spec.arms) > 2 else None,
    )
