"""CTPM on simulated markets: `python -m benchmarks.markets regret`."""

import pandas as pd

from causal_ppl import datasets

from . import peers
from .common import arguments, ctpm, halves, show
from .rankers import RANKERS
from .tasks import SEEDS, MarketTask, geometric_mean, markets


def regret(seeds: tuple[int, ...]) -> None:
    """Regret per subject with no limit and under the budget, beside LightGBM's."""
    rows = []
    for task in markets(seeds=seeds):
        policy = ctpm(task.roles, task.train, task.candidates)
        for method, own in {"ctpm": policy, **halves(policy)}.items():
            plans = [own.recommend(task.test, budget=b) for b in (None, {"cost": task.budget})]
            row = {"name": task.name, "repeat": task.repeat, "method": method} | task.score(*plans)
            rows.append(row | {"model_weight": policy.model_weight_})
        print(task.name, task.repeat, f"regret {rows[-3]['regret']:.3g}", flush=True)
    each = pd.concat([pd.DataFrame(rows), peers.results("markets").query("repeat in @seeds")])
    for column in ("regret", "budget_regret"):
        table = each.pivot_table(column, "name", "method", sort=False)
        table["ratio"] = table.ctpm / table.lightgbm
        show(column, table)
        for is_dense, ratios in table.ratio.groupby(table.index.isin(datasets.DENSE_MARKETS)):
            print(f"{'dense' if is_dense else 'other'} markets: {geometric_mean(ratios):.3f}")
    ours = each[each.method == "ctpm"].groupby("name", sort=False)
    show("ranges", ours[["spend_ratio", "model_weight"]].agg(["min", "max"]))


def weighting(seeds: tuple[int, ...]) -> None:
    """The share of the oracle's value under `estimator="ipw"`, on markets of up to 20 offers."""
    for task in markets(seeds=seeds):
        if task.candidates is None or len(task.candidates) <= 20:
            policy = ctpm(task.roles, task.train, task.candidates, estimator="ipw")
            print(
                task.name, f"{_share_of_oracle(task, policy.recommend(task.test)):.2f}", flush=True
            )


def _share_of_oracle(task: MarketTask, plan: pd.DataFrame) -> float:
    scores = task.score(plan, plan)
    return 1 - scores["regret"] / scores["oracle"]


def baselines(seeds: tuple[int, ...]) -> None:
    """The share of the oracle's value: the paper's baselines, and CTPM with parts taken away."""
    results, kept = {}, peers.results("markets").set_index(["name", "repeat"])
    for task in markets(("smooth", "segments", "peaked"), seeds):
        policy = ctpm(task.roles, task.train, task.candidates)
        # One candidate and one dose for all: those that the policy gives most often in training.
        usual = policy.recommend(task.train.head(5000)).query("treat")
        offer = {"candidates": [usual.candidate.mode()[0]]} if task.candidates is not None else {}
        dose = {"doses": [usual.dose.mode()[0]]} if "dose" in task.roles else {}
        plans = {
            "ctpm": policy.recommend(task.test),
            "no match": policy.recommend(task.test, **offer),
            "no dose": policy.recommend(task.test, **dose),
            "neither": policy.recommend(task.test, **offer, **dose),
        }
        log, covariates = task.train, task.roles["covariates"]
        arrays = log[covariates], log.treated, log.revenue - log.cost, task.test[covariates]
        action = {"candidate": usual.candidate.mode()[0], "dose": dose.get("doses", [None])[0]}
        for name, ranker in RANKERS.items():
            treat = ranker(*(array.to_numpy() for array in arrays)) > 0
            plans[name] = plans["neither"].assign(treat=treat, **action)
        results[task.name, task.repeat] = {
            name: _share_of_oracle(task, plan) for name, plan in plans.items()
        }
        peer = kept.loc[task.name, task.repeat]
        results[task.name, task.repeat]["lightgbm"] = 1 - peer.regret / peer.oracle
    show(baselines.__doc__ or "", pd.DataFrame(results))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (regret, weighting, baselines)}
    asked = arguments(__doc__, tables, seeds=1)  # the peer's results are kept for two
    for table in asked.tables:
        tables[table](SEEDS[: asked.seeds])
