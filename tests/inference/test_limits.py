"""Stock, quotas and eligibility, in the one solver."""

import numpy as np
import pandas as pd
import pytest
from fixtures.campaign import ARMS, NEW, subjects
from fixtures.tables import OFFERS, ctpm, make_catalogue, make_log
from pandas.testing import assert_frame_equal
from scipy import optimize, sparse

import causal_ppl as cp
from causal_ppl.inference.policy.allocation import choice_problem, settlement
from causal_ppl.inference.policy.allocation.choice_problem import Problem

NORTH, SOUTH = (NEW.region == name for name in ("north", "south"))
ELIGIBLE = pd.DataFrame({"call": NEW.b > -1, "mail": True, "visit": ~NORTH})
LIMITS = {
    "share": 0.5,
    "budget": {"cost": 450},
    "capacity": {"call": 200, "visit": 30},
    "eligible": ELIGIBLE,
    "at_most": {"region": {"north": 100}},
    "at_least": {"region": {"south": 550}},
}


def assert_within(plan):
    treated = plan[plan.treat]
    assert len(treated) <= 0.5 * len(NEW)
    assert treated.candidate.map(ARMS).sum() <= 450 + 1e-9
    assert (treated.candidate == "call").sum() <= 200
    assert (treated.candidate == "visit").sum() <= 30
    assert plan.treat[NORTH].sum() <= 100
    assert plan.treat[SOUTH].sum() >= 550
    assert all(ELIGIBLE.loc[row, arm] for row, arm in treated.candidate.items())


def test_all_limits_hold_together_at_the_linear_programs_value(channels):
    plan = channels.recommend(NEW, **LIMITS)
    assert_within(plan)
    gain = np.column_stack([channels.recommend(NEW, candidates=[arm]).score for arm in ARMS])
    ones = np.ones_like(gain)
    uses = [ones, ones * [*ARMS.values()], ones * [1, 0, 0], ones * [0, 0, 1]]
    uses += [ones * NORTH.to_numpy()[:, None], -ones * SOUTH.to_numpy()[:, None]]
    one_each = sparse.kron(sparse.eye_array(len(NEW)), np.ones((1, 3)))
    sides = sparse.vstack([sparse.csr_array(np.reshape(uses, (6, -1))), one_each])
    room = [0.5 * len(NEW), 450, 200, 30, 100, -550, *ones[:, 0]]
    bounds = np.column_stack([np.zeros(gain.size), ELIGIBLE.to_numpy().ravel()])
    best = -optimize.linprog(-gain.ravel(), sides, room, bounds=bounds).fun
    assert 0.99 * best < plan.score[plan.treat].sum() <= best * (1 + 1e-6)


def test_the_order_of_rows_changes_nothing(channels):
    shuffled = channels.recommend(NEW.sample(frac=1, random_state=0), **LIMITS)
    assert_frame_equal(shuffled.sort_index(), channels.recommend(NEW, **LIMITS), atol=1e-5)


def test_exploring_keeps_every_limit(channels):
    for seed in range(3):
        assert_within(channels.recommend(NEW, explore=0.1, random_state=seed, **LIMITS))


def test_limits_apply_over_all_partitions(channels):
    dd = pytest.importorskip("dask.dataframe")
    lazy, expected = dd.from_pandas(NEW, 3), channels.recommend(NEW, **LIMITS)
    for eligible in (ELIGIBLE, dd.from_pandas(ELIGIBLE, 3)):
        plan = channels.recommend(lazy, **LIMITS | {"eligible": eligible}).compute()
        assert_frame_equal(plan, expected, atol=1e-5)
    plan = channels.recommend(lazy, eligible=lazy.a > 0).compute()
    assert_frame_equal(plan, channels.recommend(NEW, eligible=NEW.a > 0), atol=1e-5)
    assert plan.treat.any()
    assert not plan.treat[NEW.a <= 0].any()


def test_limits_that_conflict_are_named_and_others_are_not(channels):
    limits = {"capacity": {"visit": 900}, "at_least": {"region": {"south": 550}}}
    with pytest.raises(ValueError, match="No plan meets") as error:
        channels.recommend(NEW, share=0.1, **limits)
    assert "a share of 0.1; at least 550 rows with region = south." in str(error.value)
    with pytest.raises(ValueError, match="this limit: at least 550 rows"):
        channels.recommend(NEW, eligible=~SOUTH, **limits)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"capacity": {"cal": 5}}, "unknown arm: 'cal'"),
        ({"capacity": {"call": 0.2}}, "whole number"),
        ({"capacity": 5}, "maps labels"),
        ({"at_most": {"region": {"North": 5}}}, "'North', which no row has"),
        ({"at_most": {"regio": {"north": 5}}}, "Did you mean 'region'"),
        ({"at_least": {"y": {1: 5}}}, "not known beforehand"),
        ({"eligible": NEW.a}, "true or false"),
        ({"eligible": NORTH[5:]}, "does not cover"),
        ({"eligible": ELIGIBLE[["call"]]}, "lacks .'mail', 'visit'"),
        ({"explore": 2}, "explore"),
    ],
)
def test_a_malformed_limit_is_refused(channels, limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        channels.recommend(NEW, **limits)


def test_evaluate_values_the_same_plan_overall_and_by_group(channels):
    log = subjects(len(NEW), seed=1, logged=True)
    plan = channels.recommend(log, **LIMITS)
    whole = channels.evaluate(log, compare={"same": plan}, **LIMITS).estimate
    assert whole["learned - same", "objective"] == pytest.approx(0, abs=1e-9)
    parts = channels.evaluate(log, by="region", **LIMITS).loc["learned"]
    assert np.allclose(parts.estimate["share"], plan.treat.groupby(log.region).mean())
    gains = parts.loc["objective"]
    assert np.average(gains.estimate, weights=gains.rows) == pytest.approx(
        whole["learned", "objective"]
    )
    fitted = channels.evaluate(capacity=dict.fromkeys(ARMS, 250)).estimate
    assert fitted["learned", "share"] == pytest.approx(0.3, abs=0.002)
    assert fitted["best_constant", "share"] == pytest.approx(0.1, abs=0.002)


def test_stock_reaches_past_the_shortlist():
    log, catalogue = make_log(300), make_catalogue()
    policy = ctpm(**OFFERS, maximize=cp.Effect("sales")).fit(log, candidates=catalogue)
    offered = pd.DataFrame({"price": np.linspace(4, 9.5, 400)}).rename_axis("offer")
    plan = policy.recommend(log, candidates=offered, capacity=dict.fromkeys(range(350), 1))
    assert plan.candidate[plan.treat & (plan.candidate < 350)].is_unique
    scarce = policy.recommend(log, candidates=offered, capacity=dict.fromkeys(range(400), 1))
    assert scarce.candidate[scarce.treat].is_unique
    assert scarce.treat.sum() == plan.treat.sum() > 250


@pytest.mark.parametrize("kinds", [3, 6_000])
def test_sampled_prices_and_small_programs_reach_the_dual_bound(kinds, monkeypatch):
    monkeypatch.setattr(choice_problem, "MOST_WEIGHED", 3_000)
    monkeypatch.setattr(settlement, "MOVES", 300)
    rng, rows = np.random.default_rng(0), 6_000
    kind, option = rng.integers(kinds, size=rows), np.tile(np.arange(5), rows)
    value, cost = (rng.gamma(2, size=(kinds, 5))[kind].ravel() * (option > 0) for _ in range(2))
    is_rare = np.arange(rows).repeat(5) % 500 == 0
    use = np.column_stack([cost, option == 1, option == 2, -1 * (option > 0) * is_rare])
    room = np.array([3_000, 400, 3, -12.0])
    problem = Problem(np.arange(rows).repeat(5), value, sparse.csr_array(use), np.ones(rows), room)
    chosen, prices = settlement.settle(problem), problem.prices()
    assert (use[chosen].sum(0) <= room + 1e-6).all()
    assert value[chosen].sum() > 0.995 * (
        problem.best(problem.net_value(prices)).sum() + prices @ room
    )
