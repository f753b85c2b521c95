"""CTPM on real logs, valued on held-out rows: `python -m benchmarks.campaigns thornton`."""

from itertools import product

import numpy as np
import pandas as pd

import causal_ppl as cp
from causal_ppl import datasets

from .common import arguments, ctpm, show
from .peers import BoostedRegressor
from .rankers import RANKERS
from .tasks import DATA


def _split(data: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    train = data.sample(frac=0.6, random_state=0)
    return train, data.drop(train.index)


def _matrices(train: pd.DataFrame, test: pd.DataFrame, columns: list[str]) -> list[np.ndarray]:
    x = pd.get_dummies(pd.concat([train, test])[columns]).astype(float)
    x = ((x - x.mean()) / x.std()).fillna(0).to_numpy()
    return [x[: len(train)], x[len(train) :]]


def _top(score: np.ndarray, share: float | None) -> np.ndarray:
    return score > (0 if share is None else np.quantile(score, 1 - share))


def _lightgbm(
    x: np.ndarray, logged: np.ndarray, y: np.ndarray, new: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    """Expected outcomes of new rows under each action of the grid."""
    model = BoostedRegressor(leaves=(7, 15, 63)).fit(np.column_stack([x, logged]), y)
    return np.stack(
        [model.mean(np.column_stack([new, np.tile(a, (len(new), 1))])) for a in grid], 1
    )


def _report(
    title: str, policy: cp.CTPM, test: pd.DataFrame, share: float | None, plans: dict
) -> None:
    table = policy.evaluate(test, share=share, compare=plans).xs("objective", level="quantity")
    show(title, table[["estimate", "lower", "upper", "ess"]])


def hillstrom() -> None:
    dataset = datasets.load_hillstrom(path=DATA / "hillstrom" / "hillstrom.csv")
    (train, test), share = _split(dataset.data), 0.3
    roles = {"treatment": "segment", "control": dataset.control, "covariates": dataset.covariates}
    policy = ctpm(roles, train, maximize=cp.Effect("visit"))
    x, new = _matrices(train, test, dataset.covariates)
    arms = train.groupby("segment", observed=True).visit.mean().sort_values().index.to_numpy()
    two = train.segment.isin([dataset.control, arms[-1]]).to_numpy()
    arrays = (
        x[two],
        (train.segment == arms[-1]).to_numpy(int)[two],
        train.visit.to_numpy(float)[two],
        new,
    )
    plans = {
        name: pd.DataFrame(
            {"treat": _top(ranker(*arrays), share), "candidate": arms[-1]}, test.index
        )
        for name, ranker in RANKERS.items()
    }
    logged = train.segment.to_numpy()[:, None] == arms
    means = _lightgbm(x, logged, train.visit.to_numpy(float), new, np.eye(3))
    gains = means[:, 1:] - means[:, :1]
    plans["lightgbm"] = pd.DataFrame(
        {"treat": _top(gains.max(1), share), "candidate": arms[1:][gains.argmax(1)]}, test.index
    )
    _report("Hillstrom: visits per customer, mailing 30%", policy, test, share, plans)


def thornton() -> None:
    dataset = datasets.load_thornton()
    data = dataset.data.assign(paid=lambda d: d.tinc * d.got * d["any"])
    train, test = _split(data)
    roles = {"treatment": "any", "dose": "tinc", "covariates": dataset.covariates}
    policy = ctpm(roles, train, maximize=3 * cp.Effect("got") - cp.Effect("paid"))
    x, new = _matrices(train, test, dataset.covariates)
    t, y = train["any"].to_numpy(), (3 * train.got - train.paid).to_numpy(float)
    doses = train.tinc[t == 1].quantile(np.linspace(0, 1, 11), interpolation="nearest").unique()
    means = _lightgbm(
        x, np.column_stack([t, train.tinc]), y, new, np.array([(0, 0), *product([1], doses)])
    )
    gains = means[:, 1:] - means[:, :1]
    constant = doses[gains.mean(0).argmax()]
    plans = {
        name: pd.DataFrame({"treat": ranker(x, t, y, new) > 0, "dose": constant}, test.index)
        for name, ranker in RANKERS.items()
    }
    plans["lightgbm"] = pd.DataFrame(
        {"treat": gains.max(1) > 0, "dose": doses[gains.argmax(1)]}, test.index
    )
    _report("Thornton: $3 per result collected, less incentives paid", policy, test, None, plans)


def karlan_zinman() -> None:
    dataset = datasets.load_karlan_zinman(
        path=DATA / "karlan_zinman" / "kz_demandelasts_aer08.dta.gz"
    )
    train, test = _split(dataset.data)
    roles = {"dose": "offer4", "covariates": dataset.covariates, "cluster": dataset.cluster}
    policy = ctpm(roles, train, maximize=cp.Effect("grossinterest"))
    ranges = (
        train.groupby("risk", observed=True).offer4.agg(["min", "max"]).loc[test.risk].to_numpy()
    )
    x, new = _matrices(train, test, dataset.covariates)
    doses = train.offer4.quantile(np.linspace(0, 1, 11), interpolation="nearest").unique()
    means = _lightgbm(x, train.offer4, train.grossinterest.to_numpy(float), new, doses[:, None])
    means[(doses < ranges[:, :1]) | (doses > ranges[:, 1:])] = -np.inf
    plans = {"lightgbm": pd.DataFrame({"dose": doses[means.argmax(1)]}, test.index)}
    _report(
        "Karlan-Zinman: gross interest per offer, against the logged rates",
        policy,
        test,
        None,
        plans,
    )
    rates = policy.recommend(test).dose.to_numpy()
    inside = (ranges[:, 0] <= rates) & (rates <= ranges[:, 1])
    print(f"{inside.sum():,} of {len(inside):,} recommended rates lie in their risk class's range")


def census() -> None:
    dataset = datasets.load_census(path=DATA / "census1990" / "USCensus1990.recoded50k.txt.gz")
    (train, test), share = _split(dataset.data), 0.2
    income, children, married = (
        cp.Effect(name, per="treated") for name in ("income", "children", "married")
    )
    roles = {"treatment": "works_more", "covariates": dataset.covariates}
    x, new = _matrices(train, test, dataset.covariates)
    t = train.works_more.to_numpy()
    y = (train.income + 3 * train.children).to_numpy(float)
    plans = {
        name: pd.DataFrame({"treat": _top(r(x, t, y, new), share)}, test.index)
        for name, r in RANKERS.items()
    }
    means = _lightgbm(x, t, y, new, np.array([[0], [1]]))
    plans["lightgbm"] = pd.DataFrame({"treat": _top(means[:, 1] - means[:, 0], share)}, test.index)
    # The paper's cost is minus the number of children.
    objectives = {"income + 3 children": income + 3 * children}
    objectives["the paper's product with marriage"] = married * (income + 3 * children)
    for name, objective in objectives.items():
        policy = ctpm(roles, train, maximize=objective)
        _report(f"Census: {name}, per treated, top 20%", policy, test, share, plans)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (hillstrom, thornton, karlan_zinman, census)}
    for table in arguments(__doc__, tables).tables:
        tables[table]()
