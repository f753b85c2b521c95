"""Coverage of 95% intervals by kind of confounder: `python -m benchmarks.adjustment stores`."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import expit

import causal_ppl as cp

from .common import arguments, rate, show

ROWS = 1_000
Rng = np.random.Generator
Case = tuple[pd.DataFrame, dict]  # a table with `t` and `y`, and settings


def _confounded(rng: Rng, trait: np.ndarray, **columns: object) -> pd.DataFrame:
    """`trait` raises both the chance of treatment and the outcome. The effect is 1."""
    t = (rng.random(len(trait)) < expit(trait)) * 1
    return pd.DataFrame({**columns, "t": t, "y": trait + t + rng.normal(size=len(trait))})


def _stores(rng: Rng, count: int, label: Callable) -> pd.DataFrame:
    store = rng.integers(count, size=ROWS)
    return _confounded(rng, rng.normal(size=count)[store], store=label(store))


def stores(rng: Rng) -> Case:
    return _stores(rng, 150, lambda store: [f"store {i}" for i in store]), {}


def clusters(rng: Rng) -> Case:
    return _stores(rng, 250, np.asarray).assign(x=rng.normal(size=ROWS)), {"cluster": "store"}


def codes_and_cells(rng: Rng) -> Case:
    """A store's number, and the cells of two categories."""
    store, (a, b) = rng.integers(60, size=ROWS), rng.integers(6, size=(2, ROWS))
    trait = 0.8 * (rng.normal(size=60)[store] + rng.normal(size=(6, 6))[a, b])
    labels = {"a": pd.Categorical(a), "b": pd.Categorical(b)}
    return _confounded(rng, trait, store=1000 + 7 * store, **labels), {}


def calendar_and_gaps(rng: Rng) -> Case:
    """Weekends, evenings and winter by the clocks in Chicago; days to ship; a margin on cost."""
    hours = pd.to_timedelta(rng.integers(8 * 365 * 24, size=ROWS), "h")
    when = (pd.Timestamp("2016", tz="UTC") + hours).tz_convert("America/Chicago")
    days, margin, cost = rng.integers(15, size=ROWS), rng.normal(size=ROWS), rng.random(ROWS)
    trait = (when.day_of_week >= 5) * 1.0 + (when.hour >= 18) + np.cos(when.month * np.pi / 6) / 2
    trait = np.asarray(trait) + (days - 7) / 8 + margin / 2 - 0.5
    columns = {"ordered": when, "shipped": when + pd.to_timedelta(days, "D"), "cost": 900 * cost}
    return _confounded(rng, trait, **columns, price=900 * cost + 20 + 3 * margin), {}


def weak(rng: Rng) -> Case:
    x = rng.normal(size=(300, 100))
    trait = x @ rng.normal(size=100) / 10
    table = _confounded(rng, trait, **{f"x{j}": column for j, column in enumerate(x.T)})
    return table.assign(y=table.y + trait), {}


def targeted(rng: Rng) -> Case:
    """Only some were eligible, by a rule on two columns."""
    x, z = rng.normal(size=(2, ROWS))
    t = (x > -0.5) * (z > -0.3) * (rng.random(ROWS) < expit(0.5 * x))
    return pd.DataFrame({"x": x, "z": z, "t": t * 1, "y": x + z + t + rng.normal(size=ROWS)}), {}


def _average(build: Callable[[Rng], Case]) -> Callable[[Rng], pd.DataFrame]:
    def estimates(rng: Rng) -> pd.DataFrame:
        table, settings = build(rng)
        names = [name for name in table if name not in ("t", "y", settings.get("cluster"))]
        model = cp.NESTER(treatment="t", outcome="y", covariates=names, progress=False, **settings)
        return model.fit(table).average_effect().assign(truth=1.0).set_axis([build.__name__])

    return estimates


def doses(rng: Rng) -> pd.DataFrame:
    """A log-normal dose with a mass at zero. The response jumps there, and is then logarithmic."""

    def curve(dose: np.ndarray) -> np.ndarray:
        return np.log1p(5 * dose) + 0.5 * (dose > 0)

    x, asked = rng.normal(size=ROWS), np.array([0, 0.8, 1.1, 4])
    dose = (rng.logistic(size=ROWS) < x + 1) * np.exp(0.7 * x + 1.5 * rng.normal(size=ROWS))
    table = pd.DataFrame({"x": x, "t": dose, "y": 2 * x + curve(dose) + rng.normal(size=ROWS)})
    model = cp.NESTER(treatment="t", outcome="y", covariates=["x"], control=1, progress=False)
    found = model.fit(table).average_effect(doses=asked)
    found["truth"] = curve(asked) - curve(np.array(1))
    return found.rename(lambda value: f"dose {value:g} against 1")


_TABLES = (stores, clusters, codes_and_cells, calendar_and_gaps, weak, targeted)
KINDS = {build.__name__: _average(build) for build in _TABLES} | {"doses": doses}


def _summary(table: pd.DataFrame) -> pd.Series:
    error, finite = table.estimate - table.truth, np.isfinite(table.sd)
    rmse = np.sqrt(np.mean(error[finite] ** 2))
    return pd.Series(
        {
            "covered": rate(table.truth.between(table.lower, table.upper)[finite]),
            "bias": error[finite].mean(),
            "rmse": rmse,
            "width_ratio": (table.upper - table.lower)[finite].mean() / (2 * 1.96 * rmse),
            "unbounded": int((~finite).sum()),
        }
    )


if __name__ == "__main__":
    asked = arguments(__doc__, KINDS, repeats=200, seed=5000)
    for name in asked.tables:
        seeds = range(asked.seed, asked.seed + asked.repeats)
        found = pd.concat(KINDS[name](np.random.default_rng(seed)) for seed in seeds)
        show(name, found.groupby(level=0, sort=False).apply(_summary))
