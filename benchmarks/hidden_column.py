"""Sensitivity against a known truth: `python -m benchmarks.hidden_column strength`."""

import doubleml
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import causal_ppl as cp

from .common import arguments, show

ROWS, COVARIATES = 9_000, ["a", "b", "c", "flag"]
ON_OUTCOME = 0.4


def draw(rows: int, seed: int) -> tuple[pd.DataFrame, dict]:
    """A table, and the strength that its flag has if it is hidden."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=COVARIATES[:3])
    share = expit(0.6 * data.a - 1)
    off, on = (expit(0.7 * data.a - 0.9 + 0.9 * flag) for flag in (0, 1))
    data["flag"] = (rng.random(rows) < share) * 1
    chance, unaware = on.where(data.flag == 1, off), share * on + (1 - share) * off
    data["t"] = (rng.random(rows) < chance) * 1
    data["y"] = data.a + data.b / 2 + ON_OUTCOME * data.flag + data.t + rng.normal(size=rows)
    given_arm = share * (on / unaware).where(data.t == 1, (1 - on) / (1 - unaware))
    long, short = ((1 / (p * (1 - p))).mean() for p in (chance, unaware))
    cf_y = ON_OUTCOME**2 * (given_arm * (1 - given_arm)).mean()
    return data, {"cf_y": cf_y, "cf_d": long / short - 1}


def strengths(seed: int) -> pd.DataFrame:
    data = draw(ROWS, seed)[0]
    model = cp.NESTER(treatment="t", outcome="y", covariates=COVARIATES, progress=False).fit(data)
    found = {"causal_ppl": model.sensitivity(benchmark="flag").iloc[-1]}
    quiet = {"verbose": -1, "n_jobs": 1}
    learners = {
        "DoubleML, the true form": (LinearRegression(), LogisticRegression()),
        "DoubleML, default LightGBM": (LGBMRegressor(**quiet), LGBMClassifier(**quiet)),
    }
    for name, pair in learners.items():
        np.random.seed(seed)  # DoubleML draws its folds from this
        peer = doubleml.DoubleMLIRM(doubleml.DoubleMLData(data, "y", "t", COVARIATES), *pair)
        found[name] = peer.fit().sensitivity_benchmark(["flag"]).iloc[0]
    return pd.DataFrame(found).T[["cf_y", "cf_d"]].astype(float)


if __name__ == "__main__":
    asked = arguments(__doc__, ["strength"], repeats=5)
    table = pd.concat(map(strengths, range(1000, 1000 + asked.repeats)))
    show("strength", table.groupby(level=0, sort=False).agg(["mean", "min", "max"]))
    print("truth:", draw(10**6, 0)[1])
