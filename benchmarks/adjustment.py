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


def codes(rng: Rng) -> Case:
    return _stores(rng, 80, lambda store: 1000 + 7 * store), {}


def clusters(rng: Rng) -> Case:
    return _stores(rng, 250, np.asarray).assign(x=rng.normal(size=ROWS)), {"cluster": "store"}


def cells(rng: Rng) -> Case:
    a, b = rng.integers(7, size=(2, ROWS))
    trait = rng.normal(size=(7, 7))[a, b]
    return _confounded(rng, trait, a=pd.Categorical(a), b=pd.Categorical(b)), {}


def calendar(rng: Rng) -> Case:
    """Weekends, evenings and winter, by the clocks in Chicago."""
    hours = pd.to_timedelta(rng.integers(3 * 365 * 24, size=ROWS), "h")
    when = (pd.Timestamp("2022", tz="UTC") + hours).tz_convert("America/Chicago")
    trait = 1.2 * (when.weekday >= 5) + (when.hour >= 18) + 0.7 * np.cos(when.month * np.pi / 6)
    return _confounded(rng, np.asarray(trait) - 0.6, when=when), {}


def gaps(rng: Rng) -> Case:
    """Days to ship, and the margin between price and cost."""
    days, margin = rng.integers(15, size=ROWS), rng.normal(size=ROWS)
    ordered = pd.Timestamp("2015") + pd.to_timedelta(rng.integers(3650, size=ROWS), "D")
    cost = rng.uniform(100, 900, ROWS)
    columns = {"ordered": ordered, "shipped": ordered + pd.to_timedelta(days, "D")}
    trait = 0.7 * (days - 7) / 4.3 + 0.7 * margin
    return _confounded(rng, trait, **columns, cost=cost, price=cost + 20 + 3 * margin), {}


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


def _doses(
    rng: Rng, x: np.ndarray, dose: np.ndarray, curve: Callable, control: float, doses: list[float]
) -> pd.DataFrame:
    table = pd.DataFrame({"x": x, "t": dose, "y": 2 * x + curve(dose) + rng.normal(size=ROWS)})
    model = cp.NESTER(treatment="t", outcome="y", covariates=["x"], control=control, progress=False)
    found = model.fit(table).average_effect(doses=doses)
    found["truth"] = curve(np.array(doses)) - curve(np.array(control))
    return found.rename(lambda value: f"dose {value:g} against {control:g}")


def skewed_doses(rng: Rng) -> pd.DataFrame:
    x = rng.normal(size=ROWS)
    return _doses(rng, x, np.exp(0.7 * x + 1.5 * rng.normal(size=ROWS)), np.log, 1, [0.8, 1.1, 4])


def doses_with_zeros(rng: Rng) -> pd.DataFrame:
    x = rng.normal(size=ROWS)
    dose = (rng.logistic(size=ROWS) < x) * rng.gamma(1.2, np.exp(0.4 * x))
    return _doses(rng, x, dose, lambda d: np.sqrt(d) + 0.5 * (d > 0), 0, [0.1, 0.5, 2])


KINDS = {
    **{b.__name__: _average(b) for b in (stores, codes, clusters, cells, calendar, gaps)},
    **{b.__name__: _average(b) for b in (weak, targeted)},
    **{kind.__name__: kind for kind in (skewed_doses, doses_with_zeros)},
}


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
