"""`evaluate` over many offers and a dose: `python -m benchmarks.plan_values offers thousand`."""

import numpy as np
import pandas as pd

import causal_ppl as cp

from .common import arguments, ctpm, rate, show

LOGS_PER_FIT = 50


def _misleading(market: cp.datasets.Market) -> pd.DataFrame:
    """The log, with an effect on revenue that later logs do not have."""
    log = market.log
    trait = market.candidates.iloc[:, 0].reindex(log.offer).to_numpy()
    false = (1.5 * log.dose * np.tanh(log.x3) + 0.6 * trait * np.sign(log.x2)).fillna(0)
    return log.assign(revenue=log.revenue + false)


def _case(name: str, rows: int, repeats: int, seed: int, wrong: bool = False) -> dict:
    """Each fit is valued on new logs the size of its own held-out third."""
    found = []
    for repeat in range(seed, seed + repeats):
        if (repeat - seed) % LOGS_PER_FIT == 0:
            market = cp.datasets.make_market(name, rows, random_state=repeat)
            log = _misleading(market) if wrong else market.log
            policy = ctpm(market.roles, log, market.candidates)
        new = cp.datasets.make_market(name, rows // 3, random_state=repeat + 10**6).log
        revenue, cost = market.effects(new, policy.recommend(new)).mean()
        row = policy.evaluate(new).loc["learned", "objective"]
        found.append({**row[["estimate", "lower", "upper", "ess"]], "truth": revenue - cost})
    table = pd.DataFrame(found)
    error, finite = table.estimate - table.truth, np.isfinite(table.upper)
    rmse = np.sqrt(np.mean(error**2))
    return {
        "finite": finite.mean(),
        "rmse": rmse,
        "bias": error.mean(),
        "covered": rate(table.truth.between(table.lower, table.upper)[finite]),
        "width_ratio": (table.upper - table.lower)[finite].mean() / (2 * 1.96 * rmse),
        "ess": table.ess.median(),
    }


CASES = {
    "offers": ("smooth", 10_000, False),
    "confounded": ("confounded", 10_000, False),
    "wrong": ("smooth", 10_000, True),
    "thousand": ("thousand", 50_000, False),
    "thousand_wrong": ("thousand", 50_000, True),
}

if __name__ == "__main__":
    asked = arguments(__doc__, CASES, repeats=200, seed=4000)
    for case in asked.tables:
        name, rows, wrong = CASES[case]
        show(case, pd.DataFrame([_case(name, rows, asked.repeats, asked.seed, wrong)]))
