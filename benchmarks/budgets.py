"""Whether budgets hold, alone and together: `python -m benchmarks.budgets spend joint`."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

import causal_ppl as cp
from causal_ppl.inference.policy.spend_curves import SpendCurve

from .common import arguments, ctpm, show, with_rule

COVARIATES = ["x0", "x1", "x2"]
BUDGETS = (0.02, 0.1, 0.5)  # of the true cost of treating everyone
# Each kind's rows, the chance that a treated row costs anything, and what all rows cost anyway.
KINDS = {
    "skewed": (3_000, 1.0, 0.0),
    "mostly zero": (8_000, 0.05, 0.0),
    "on a base": (3_000, 1.0, 1.0),
}


def _subjects(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(rows, 3)), columns=COVARIATES)


def _true_cost(x: pd.DataFrame) -> pd.Series:
    """Not a plain exponential, which a log link would hold exactly."""
    return np.logaddexp(0, 2 * x.x0 - 1) + 0.1 * (1 + (x.x1 > 0))


def spend(repeats: int, seed: int) -> pd.DataFrame:
    """True spend over the budget, and whether the 95% interval of `spend` holds the truth."""
    found = []
    for kind, (rows, chance, base) in KINDS.items():
        for rng in map(np.random.default_rng, range(seed, seed + repeats)):
            log, new = (
                _subjects(rng, rows).assign(t=rng.integers(2, size=rows)),
                _subjects(rng, 5_000),
            )
            noise = rng.gamma(2, 0.5, rows) * (rng.random(rows) < chance) / chance
            log["cost"] = log.t * _true_cost(log) * noise + base * rng.gamma(4, 0.25, rows)
            log["y"] = log.x1 + log.t * (2 + 0.5 * log.x2) + rng.normal(size=rows)
            roles = {"treatment": "t", "covariates": COVARIATES, "outcomes": ["cost"]}
            policy, cost = ctpm(roles, log, maximize=cp.Effect("y")), _true_cost(new)
            for share in BUDGETS:
                plan = policy.recommend(new, budget={"cost": share * cost.sum()})
                spent, interval = cost[plan.treat].sum(), policy.spend(plan).loc["cost"]
                covers = interval.lower <= spent <= interval.upper
                found.append((kind, share, spent / (share * cost.sum()), covers))
    table = pd.DataFrame(found, columns=["kind", "budget", "ratio", "covers"])
    parts = {"mean": ("ratio", "mean"), "most": ("ratio", "max"), "covers": ("covers", "mean")}
    groups = table.assign(kept=table.ratio <= 1.1).groupby(["kind", "budget"], sort=False)
    return groups.agg(within_a_tenth=("kept", "mean"), **parts)


def _optimum(gain: np.ndarray, uses: list[np.ndarray], room: list[float]) -> float:
    """Of the linear program, for tables shaped (rows, arms)."""
    one_each = sparse.kron(sparse.eye_array(len(gain)), np.ones((1, gain.shape[1])))
    sides = sparse.vstack([sparse.csr_array(np.reshape(uses, (len(uses), -1))), one_each])
    return -linprog(-gain.ravel(), sides, [*room, *np.ones(len(gain))]).fun


def joint(repeats: int, seed: int) -> pd.DataFrame:
    """The plan's total `score` over a linear program's, under random budgets and a share."""
    rng, arms = np.random.default_rng(seed), ["call", "mail", "visit"]
    log = _subjects(rng, 4_000).assign(t=rng.choice(["none", *arms], 4_000))
    call, mail, visit = (log.t == arm for arm in arms)
    log["y"] = call * (2 + log.x0) + mail * (1 + 0.3 * log.x1) + visit * (3 - log.x2)
    log["y"] += rng.normal(size=len(log))
    log["hours"] = (call + 3 * visit) * np.exp(0.3 * log.x1) * rng.gamma(6, 1 / 6, len(log))
    log["letters"] = mail * 1.0
    roles = {"treatment": "t", "control": "none", "covariates": COVARIATES}
    objective = cp.Effect("y") - cp.Cost({"call": 0.3, "mail": 0.1, "visit": 1.0})
    policy = ctpm(roles, log, maximize=objective, outcomes=["hours", "letters"])
    # The program sees `score` and the effects alone, so the policy must too.
    policy = with_rule(policy, model_weight=1.0, calibration=(SpendCurve(),) * 5)
    found = []
    for repeat in range(repeats):
        new = _subjects(rng, (2_000, 20_000)[repeat % 2])
        each = [policy.recommend(new, candidates=[arm]) for arm in arms]
        names = ["hours", "letters", "cost"][: 2 + repeat // 2 % 2]
        budget = {name: rng.uniform(0.03, 0.3) * len(new) for name in names}
        share = rng.uniform(0.15, 0.6)
        plan = policy.recommend(new, budget=budget, share=share).query("treat")
        uses = [np.column_stack([own[f"effect_{name}"] for own in each]) for name in names]
        gain = np.column_stack([own.score for own in each])
        best = _optimum(gain, [*uses, np.ones_like(gain)], [*budget.values(), share * len(new)])
        fullest = max(plan[f"effect_{name}"].sum() / amount for name, amount in budget.items())
        found.append((len(new), len(names), plan.score.sum() / best, fullest))
    return pd.DataFrame(found, columns=["rows", "budgets", "of the optimum", "fullest budget"])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (spend, joint)}
    asked = arguments(__doc__, tables, repeats=10, seed=6000)
    for name in asked.tables:
        show(tables[name].__doc__ or name, tables[name](asked.repeats, asked.seed))
