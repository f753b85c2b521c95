"""The CTPM paper's Equation 22 on data with no effect: `python -m benchmarks.placebo`.

The cohorts are the logged dose split at its median, as in the paper. Equation 22 weights both by
the likelihood of the logged dose, so its weights see the cohort, and learn to pair treated rows
of high outcome with controls of low outcome.
"""

import numpy as np
import pandas as pd
import torch

import causal_ppl as cp
from causal_ppl.models import BetaDose

from .common import ctpm, show

ROWS, TOP = 20_000, 0.2
COVARIATES = [f"x{i}" for i in range(5)]


def make_log(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(rng.normal(size=(ROWS, 5)), columns=COVARIATES)
    log["y"] = log.x0 + 0.5 * log.x1 + rng.normal(size=ROWS)
    log["dose"] = rng.uniform(size=ROWS)
    return log.assign(treated=log.dose > 0.5)


def equation_22(train: pd.DataFrame, test: pd.DataFrame) -> dict:
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    ).double()

    def weights(log: pd.DataFrame) -> torch.Tensor:
        subject, location, sharpness = network(torch.tensor(log[COVARIATES].to_numpy())).T
        likelihood = BetaDose.peaked(location, sharpness.clamp(max=3))
        return subject.sigmoid() * likelihood.log_prob(torch.tensor(log.dose.to_numpy())).exp()

    adam = torch.optim.Adam(network.parameters(), lr=0.01)
    y, treated = torch.tensor(train.y.to_numpy()), torch.tensor(train.treated.to_numpy())
    for _ in range(300):
        weight = weights(train)
        means = [weight[side] @ y[side] / weight[side].sum() for side in (treated, ~treated)]
        adam.zero_grad()
        (means[1] - means[0]).backward()
        adam.step()
    # Weights are normalised within each cohort, so each is ranked by itself.
    score = pd.Series(weights(test).detach().numpy())
    arms = test[score.groupby(test.treated).rank(pct=True) > 1 - TOP].groupby("treated").y
    return {"estimate": arms.mean().diff().iloc[1], "sd": np.sqrt((arms.sem() ** 2).sum())}


if __name__ == "__main__":
    train, test = make_log(0), make_log(1)
    results = {"Equation 22 as printed": equation_22(train, test)}
    roles = {"treatment": "treated", "dose": "dose", "covariates": COVARIATES}
    for estimator in ("ipw", "doubly_robust"):
        policy = ctpm(roles, train, maximize=cp.Effect("y", per="treated"), estimator=estimator)
        value = policy.evaluate(test, share=TOP).loc["learned", "objective"]
        results[f"CTPM, {estimator}"] = value[["estimate", "sd"]].to_dict()
    show("Effect among the held-out top fifth; the truth is 0", pd.DataFrame(results).T)
