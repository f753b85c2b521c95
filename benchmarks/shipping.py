"""Limits, live decisions, rules and later rounds: `python -m benchmarks.shipping limits`.

Run the timed tables alone.
"""

from functools import partial

import numpy as np
import pandas as pd

import causal_ppl as cp
from causal_ppl.frames.bins import learn_bins
from causal_ppl.inference.policy.trees.search import TreeSearch

from .common import arguments, ctpm, rate, show
from .speed import timed

MILLION, ROUNDS, ROUND_ROWS = 1_000_000, 5, 2_000
CHANCES = {
    "propensity": "p_treated",
    "candidate_propensity": "p_offer",
    "dose_propensity": "p_dose",
}


def _fitted(name: str, rows: int, seed: int) -> tuple[cp.datasets.Market, cp.CTPM]:
    market = cp.datasets.make_market(name, rows, random_state=seed)
    return market, ctpm(market.roles, market.log, market.candidates)


def _subjects(name: str, rows: int, seed: int) -> pd.DataFrame:
    log = cp.datasets.make_market(name, rows, random_state=seed + MILLION).log
    return log.assign(region=pd.cut(log.x1, [-np.inf, -0.5, 0.5, np.inf], labels=[*"abc"]))


def _profit(market: cp.datasets.Market, rows: pd.DataFrame, plan: pd.DataFrame) -> float:
    revenue, cost = market.effects(rows, plan).mean()
    return revenue - cost


def _five_limits(policy: cp.CTPM, rows: pd.DataFrame) -> dict:
    offers = policy.recommend(rows[:5_000]).candidate.value_counts().index
    return {
        "share": 0.3,
        "budget": {"cost": 0.15 * len(rows)},
        "capacity": dict.fromkeys(offers, round(0.03 * len(rows))),
        "at_most": {"region": {"a": round(0.05 * len(rows))}},
        "at_least": {"region": {"c": round(0.15 * len(rows))}},
    }


def limits(repeats: int, seed: int) -> pd.DataFrame:
    """Seconds for a million subjects, among 20 offers and 20 doses or one."""
    _, policy = _fitted("smooth", 20_000, seed)
    rows = _subjects("smooth", MILLION, seed)
    five, found = _five_limits(policy, rows), {}
    one_stock = {"capacity": dict([*five["capacity"].items()][:1])}
    cases = {"one stock, one dose": one_stock | {"doses": [0.5]}, "one dose": {"doses": [0.5]}}
    for name, changes in (cases | {"all doses": {}}).items():
        seconds, plan = timed(partial(policy.recommend, **five | changes), rows)
        treated = plan[plan.treat]
        found[name] = {
            "seconds": seconds,
            "most of one offer": treated.candidate.value_counts().max(),
        }
        found[name] |= rows.region[plan.treat].value_counts().to_dict()
    found["rules, on a budget"] = {
        "seconds": timed(lambda: policy.rules(rows, budget=five["budget"]))[0]
    }
    return pd.DataFrame(found).T


def live(repeats: int, seed: int) -> pd.DataFrame:
    """Median milliseconds for one row, and predicted spend over the budget on new batches."""
    found = {}
    for name in ("simple", "smooth", "dense_waves"):
        policy, rows = _fitted(name, 12_000, seed)[1], _subjects(name, 20_000, seed)
        frozen = policy.freeze(rows, budget={"cost": 2_000})
        plans = (frozen.recommend(_subjects(name, 20_000, seed + k + 1)) for k in range(repeats))
        spend = pd.Series([policy.spend(plan).estimate["cost"] / 2_000 for plan in plans])
        found[name] = {"spend": spend.mean(), "its sd": spend.std()}
        inputs = {
            "dict": rows[:500].to_dict("records"),
            "frame": [rows.iloc[[k]] for k in range(500)],
        }
        for kind, each in inputs.items():
            found[name][kind] = 1e3 * np.median([timed(frozen.recommend, row)[0] for row in each])
    return pd.DataFrame(found).T


def _exhaustive(x: np.ndarray, reward: np.ndarray) -> float:
    """The best total of any tree of depth two."""
    orders = x.argsort(0).T

    def best_split(inside: np.ndarray) -> float:
        below = (reward * inside[:, None])[orders].cumsum(1)
        return (below.max(2) + (below[:, -1:] - below).max(2)).max()

    return max(best_split(test) + best_split(~test) for c in x.T for test in c <= c[:, None])


def exhaustive(repeats: int, seed: int) -> pd.DataFrame:
    """Four leaves over the best tree of depth two, on 400 rows and six offers' true profits."""
    found = {}
    for name in ("smooth", "segments", "reserved_a", "dense_waves"):
        ratios = []
        for repeat in range(seed, seed + repeats):
            market = cp.datasets.make_market(name, 400, random_state=repeat)
            x, plan = market.log[market.covariates[:8]], market.log.assign(treat=True, dose=0.6)
            each = (
                market.effects(plan, plan.assign(candidate=c)) for c in market.candidates.index[:6]
            )
            reward = np.column_stack([np.zeros(len(x)), *(own.revenue - own.cost for own in each)])
            bins = learn_bins(x)
            codes = np.stack([own.codes(x[own.source]) for own in bins])
            search = TreeSearch(bins, codes, reward[..., None].astype(np.float32), 4)
            tree = search.best(np.zeros(0), np.zeros(0))[0]
            ratios.append(search.totals(tree)[0] / _exhaustive(x.to_numpy(), reward))
        found[name] = {"mean": np.mean(ratios), "least": min(ratios)}
    return pd.DataFrame(found).T


def rules(repeats: int, seed: int) -> pd.DataFrame:
    """Seconds on 10,000 rows, and eight leaves' share of the full policy's true value."""
    found = {}
    for name, size in (("segments", 50_000), ("smooth", 10_000)):
        market, new = (
            cp.datasets.make_market(name, size, random_state=seed),
            _subjects(name, 20_000, seed),
        )
        idle = np.random.default_rng(seed).normal(size=(size, 20 * (name == "smooth")))
        idle = pd.DataFrame(idle).add_prefix("z")
        roles = market.roles | {"covariates": [*market.covariates, *idle]}
        policy, new = (
            ctpm(roles, market.log.join(idle), market.candidates),
            new.join(idle[:10_000], how="inner"),
        )
        budget = {"cost": policy.recommend(new).query("treat").effect_cost.sum() / 4}
        for label, limit in (
            ("", {}),
            (", a fifth", {"share": 0.2}),
            (", on a budget", {"budget": budget}),
        ):
            seconds, tree = timed(lambda limit=limit: policy.rules(new, **limit))  # noqa: B023
            values = [
                _profit(market, new, own)
                for own in (tree.recommend(new), policy.recommend(new, **limit))
            ]
            found[name + label] = {
                "columns": len(roles["covariates"]),
                "seconds": seconds,
                "kept": values[0] / values[1],
            }
    return pd.DataFrame(found).T


def _responded(
    market: cp.datasets.Market, rows: pd.DataFrame, plan: pd.DataFrame, rng: np.random.Generator
) -> pd.DataFrame:
    """The log of a campaign: these rows' own noise, with the plan's effects for the logged ones."""
    logged = market.effects(rows, rows.rename(columns={"treated": "treat", "offer": "candidate"}))
    effects = market.effects(rows, plan)
    names = {"treat": "treated", "candidate": "offer", "dose": "dose"} | CHANCES
    log = rows[market.covariates].join(plan[[*names]].rename(columns=names))
    revenue = rows.revenue - logged.revenue + effects.revenue
    return log.assign(revenue=revenue, cost=effects.cost * rng.gamma(6, 1 / 6, len(rows)))


def rounds(repeats: int, seed: int) -> pd.DataFrame:
    """Each round explores a fifth, values the policy on that log, and refits on all logs so far."""
    found = []
    for repeat in range(seed, seed + repeats):
        name, rng = ("segments", "peaked")[repeat % 2], np.random.default_rng(repeat)
        market = cp.datasets.make_market(name, ROUND_ROWS, random_state=repeat)
        known = {setting: column for setting, column in CHANCES.items() if column in market.log}
        logs = [market.log]
        for turn in range(1, ROUNDS + 1):
            policy = ctpm(
                market.roles, pd.concat(logs, ignore_index=True), market.candidates, **known
            )
            for copy in range(5):  # several logs test the interval, and the last is kept
                rows = _subjects(name, ROUND_ROWS, 100 * repeat + 10 * turn + copy)
                log = _responded(market, rows, policy.recommend(rows, explore=0.2), rng)
                value = policy.evaluate(log).loc["learned", "objective"]
                truth = _profit(market, rows, policy.recommend(rows))
                regret = _profit(market, rows, market.oracle(rows)[0]) - truth
                found.append(
                    (name, turn, regret, value.estimate - truth, value.upper - value.estimate)
                )
            logs.append(log[[*market.log]])
    table = pd.DataFrame(found, columns=["market", "round", "regret", "error", "margin"])

    def summary(own: pd.DataFrame) -> pd.Series:
        width = own.margin.mean() / (1.96 * np.sqrt((own.error**2).mean()))
        covers = rate(own.error.abs() <= own.margin)
        return pd.Series({"regret": own.regret.mean(), "covers": covers, "width_ratio": width})

    show("All rounds", table.groupby("market").apply(summary))
    return table.groupby(["market", "round"]).apply(summary)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (limits, live, exhaustive, rules, rounds)}
    asked = arguments(__doc__, tables, repeats=4, seed=7000)
    for name in asked.tables:
        show(tables[name].__doc__ or name, tables[name](asked.repeats, asked.seed))
