"""Shares, budgets and values follow from the rows, and not from their order."""

import numpy as np
import pandas as pd
import pytest
from dask.dataframe import from_pandas
from pandas.testing import assert_frame_equal

import causal_ppl as cp
from causal_ppl.inference.policy import action_values, constant_actions
from causal_ppl.models import Goal

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

Y = cp.Effect("y")


def learn(log, covariates=("x",), candidates=None, **settings):
    settings = {"treatment": "t", "maximize": Y, "restarts": 1, "progress": False} | settings
    return cp.CTPM(covariates=covariates, **settings).fit(log, candidates=candidates)


def trial(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng, pd.DataFrame({"x": rng.normal(size=n), "t": rng.integers(2, size=n)})


@pytest.fixture(scope="module")
def weighted():
    rng, log = trial(3000)
    log["w"] = np.where(log.x > 0.85, 5.0, 1.0)
    log["y"] = log.t * (5 + 0.1 * log.x) + 0.3 * rng.normal(size=len(log))
    return learn(log[:1500], weights="w", maximize=Y - cp.Cost(1)), log[1500:]


@pytest.mark.parametrize("limit", [{"share": 0.2}, {"budget": {"cost": 300}}])
def test_every_plan_treats_the_same_weighted_share(weighted, limit):
    policy, new = weighted
    table = policy.evaluate(new, compare={"same": policy.recommend(new, **limit)}, **limit)
    shares = table.xs("share", level="quantity").estimate
    assert shares[["learned", "best_constant", "random", "same"]].tolist() == pytest.approx(
        [0.2] * 4, abs=0.003
    )
    assert abs(table.estimate["learned - random", "y"] - 0.03) < 0.25


def test_only_relative_weights_count_and_subjects_without_them_count_alike(weighted):
    policy, new = weighted
    plan = policy.recommend(new, budget={"cost": 300})
    idle = new.head(200).assign(w=0.0).set_axis(range(200))
    scaled = policy.recommend(pd.concat([idle, new.assign(w=new.w * 10)]), budget={"cost": 300})
    assert scaled.treat[new.index].equals(plan.treat)
    assert policy.recommend(new[["x"]], share=0.2).treat.sum() == 300


@pytest.mark.parametrize(
    ("objective", "charge"),
    [
        (Y - cp.Cost(0.1) - cp.Cost(0.1), 0.2),
        (Y - 2 * (cp.Cost(0.1) + cp.Cost(0.3) + cp.Cost(0.1)), 0.5),
        ((Y - cp.Cost(0.1)) / cp.Cost(0.1), 0.1),
        (Y * Y - cp.Cost(0.1) - cp.Cost(0.1), 0.2),
    ],
)
def test_equal_costs_in_one_sum_are_each_charged(objective, charge):
    goal = Goal.of(objective, None)
    amounts = [0, *(cost.amount for cost in goal.costs), 0]
    assert goal.quantities["cost"].numpy() @ amounts == pytest.approx(charge)


def test_a_budget_buys_exactly_what_two_equal_costs_allow():
    rng, log = trial(400)
    policy = learn(
        log.assign(y=log.t + rng.normal(size=400)), maximize=Y - cp.Cost(0.1) - cp.Cost(0.1)
    )
    assert policy.recommend(log, budget={"cost": 20}).treat.sum() == 100


@pytest.fixture(scope="module")
def segments():
    rng, log = trial(6000)
    log["x"] = rng.choice(["new", "old"], len(log))
    log["y"] = (rng.random(len(log)) < 0.1 + log.t * np.where(log.x == "old", 0.2, 0.02)) * 1
    return learn(log[:2000], propensity=0.5, maximize=Y - cp.Cost(0.01)), log[2000:]


@pytest.mark.parametrize("limit", [{"share": 0.1}, {"budget": {"cost": 4}}])
def test_tied_scores_are_not_taken_in_row_order(segments, limit):
    policy, new = segments
    table, plan = policy.evaluate(new, **limit), policy.recommend(new, **limit)
    assert table.estimate["learned", "y"] == pytest.approx(0.02, abs=0.005)
    buyers_first = new.sort_values("y", ascending=False)
    assert_frame_equal(policy.evaluate(buyers_first.reset_index(drop=True), **limit), table)
    assert_frame_equal(policy.recommend(buyers_first, **limit).sort_index(), plan)
    for rows in (buyers_first.reset_index(drop=True), buyers_first.set_axis([0] * len(new))):
        for data in (rows, from_pandas(rows, 3)):
            treat = np.asarray(policy.recommend(data, **limit).treat)
            assert treat.sum() == 400
            assert rows.y[treat].mean() == pytest.approx(new.y[new.x == "old"].mean(), abs=0.07)


@pytest.mark.slow
def test_a_fit_and_its_calibration_do_not_depend_on_the_order_of_the_log():
    market = cp.datasets.make_market("simple", 1200)
    profit = cp.Effect("revenue") - cp.Effect("cost")
    first, second = (
        learn(log, **market.roles, maximize=profit).recommend(market.log, budget={"cost": 100})
        for log in (market.log, market.log.sort_values("cost").reset_index(drop=True))
    )
    assert_frame_equal(first, second, rtol=1e-5)


@pytest.mark.parametrize(("mean", "sign"), [(-0.5, 1), (0.5, 1), (0.5, -1)])
def test_a_good_ranking_has_an_area_above_one_half_or_none(mean, sign):
    rng, log = trial(2400)
    log["cost"] = log.t + 0.1 * rng.normal(size=len(log))
    log["y"] = sign * log.t * (log.x + mean) + rng.normal(size=len(log))
    curves = learn(log, maximize=sign * Y - 0.01 * cp.Effect("cost")).curves()
    assert (curves.reward, curves.cost) == ("y", "cost")
    area = curves.areas.estimate["c_auc"]
    assert area > 0.7 if mean > 0 else np.isnan(area)


@pytest.fixture
def long_catalogue(monkeypatch):
    """The outcome is the offer's quality, and the best offer stands second in the catalogue."""
    monkeypatch.setattr(constant_actions, "FINALISTS", 8)
    monkeypatch.setattr(action_values, "BASELINE_ACTIONS", 20)
    rng, log = trial(4000)
    quality = np.linspace(0, 1, 60)
    quality[1] = 2
    log["offer"] = rng.integers(60, size=len(log))
    log["y"] = quality[log.offer] + 0.1 * rng.normal(size=len(log))
    catalogue = pd.DataFrame({"quality": quality, "offer": range(60)})
    roles = {"treatment": None, "candidate": "offer", "candidate_features": ["quality"]}
    return learn(log, candidates=catalogue, **roles), log


def test_every_candidate_counts_in_the_best_constant_and_in_the_baseline(long_catalogue):
    policy, log = long_catalogue
    gain = 2 - log.y.mean()
    assert policy.evaluate().estimate["best_constant", "y"] == pytest.approx(gain, abs=0.1)
    assert policy.recommend(log).score.mean() == pytest.approx(gain, abs=0.1)
