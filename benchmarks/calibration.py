"""Coverage and false findings over repeats: `python -m benchmarks.calibration average`."""

import numpy as np
import pandas as pd

import causal_ppl as cp

from .common import arguments, ctpm, rate, show

HOLDOUTS_PER_FIT = 4


def _coverage(rows: list[pd.Series], truths: list[float]) -> dict:
    table = pd.DataFrame(rows)
    error, bounded = table.estimate - truths, np.isfinite(table.sd)
    half_width = ((table.upper - table.lower) / 2)[bounded].mean()
    return {
        "covered": rate((table.lower <= truths) & (truths <= table.upper)),
        "width_ratio": half_width / (1.96 * np.sqrt(np.mean(error[bounded] ** 2))),
        "bias": error.mean(),
        "unbounded": int((~bounded).sum()),
    }


def average(repeats: int, seed: int) -> pd.DataFrame:
    """95% intervals of `average_effect`, on 1,000 rows."""
    results = {}
    for surface in ("weak_confounders", "clusters", "poor_overlap"):
        rows, truths = [], []
        for repeat in range(seed, seed + repeats):
            study = cp.datasets.make_study(surface, 1000, random_state=repeat)
            model = cp.NESTER(**study.roles, progress=False).fit(study.data)
            rows.append(model.average_effect().iloc[0])
            truths.append(study.average_effect)
        results[surface] = _coverage(rows, truths)
    return pd.DataFrame(results).T


def no_effect(repeats: int, seed: int) -> pd.DataFrame:
    """How often the best program has a treatment term when there is no effect."""
    results = {}
    for surface, n in (("clusters_no_effect", 1000), ("spend_no_effect", 10_000)):
        found = []
        for repeat in range(seed, seed + repeats):
            study = cp.datasets.make_study(surface, n, random_state=repeat)
            found.append(
                cp.NESTER(**study.roles, progress=False).fit(study.data).program_.has_effect
            )
        results[surface] = {"has a treatment term": rate(found)}
    return pd.DataFrame(results).T


def value(repeats: int, seed: int) -> pd.DataFrame:
    """95% intervals of `evaluate` on 2,000 new rows; a fit on 2,000 serves four such repeats."""
    results = {}
    for name in ("simple", "dose_peaked", "dose_bound"):
        rows, truths = [], []
        for repeat in range(repeats):
            if repeat % HOLDOUTS_PER_FIT == 0:
                market = cp.datasets.make_market(name, 2000, random_state=seed + repeat)
                policy = ctpm(market.roles, market.log)
            new = cp.datasets.make_market(name, 2000, random_state=seed + repeat + 10**6).log
            revenue, cost = market.effects(new, policy.recommend(new)).mean()
            rows.append(policy.evaluate(new).loc["learned", "objective"])
            truths.append(revenue - cost)
        results[name] = _coverage(rows, truths)
    return pd.DataFrame(results).T


def gain(repeats: int, seed: int) -> pd.DataFrame:
    """How often the whole interval lies above zero. A fit on 1,500 rows serves two repeats."""
    results = {}
    cases = (
        ("no_effect", "learned", None, repeats),
        ("constant", "learned - random", 0.5, repeats),
        ("simple", "learned - random", 0.5, repeats // 4),
    )
    for name, policy, share, count in cases:
        found = []
        for repeat in range(seed, seed + count // 2):
            market = cp.datasets.make_market(name, 1500, random_state=repeat)
            new = cp.datasets.make_market(name, 500, random_state=repeat + 10**6).log
            # The market with no effect has no cost either.
            objective = {"maximize": cp.Effect("revenue")} if name == "no_effect" else {}
            fitted = ctpm(market.roles, market.log, **objective)
            for rows in (None, new):
                found.append(fitted.evaluate(rows, share=share).lower[policy, "objective"] > 0)
        results[name] = {"policy": policy, "repeats": len(found), "found above zero": rate(found)}
    return pd.DataFrame(results).T


TABLES = {table.__name__: table for table in (average, no_effect, value, gain)}

if __name__ == "__main__":
    asked = arguments(__doc__, TABLES, repeats=200, seed=2000)
    for table in asked.tables:
        show(TABLES[table].__doc__ or table, TABLES[table](asked.repeats, asked.seed))
