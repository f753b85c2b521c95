"""Costs that cannot be negative, budgets that hold, and several limits at once."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linprog

import causal_ppl as cp
from causal_ppl.inference.policy.allocation.choice_problem import Problem
from causal_ppl.inference.policy.allocation.settlement import settle
from causal_ppl.inference.policy.allocation.shadow_prices import PriceSearch
from causal_ppl.inference.policy.spend_curves import SpendCurve


def subjects(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng, pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])


def learn(log, **settings):
    settings = {"maximize": cp.Effect("y"), "covariates": ["a", "b"], "treatment": "t"} | settings
    return cp.CTPM(progress=False, **settings).fit(log)


NEW = subjects(2_000, seed=1)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "settings"), [(0, {}), (1, {}), (0, {"policy_covariates": ["a"]})], ids=str
)
def test_a_skewed_cost_keeps_every_budget_down_to_nothing(base, settings):
    rng, log = subjects(2_000)
    log["t"] = rng.integers(2, size=len(log))
    log["cost"] = log.t * np.exp(log.a) * rng.gamma(2, 0.5, len(log)) + base * rng.random(len(log))
    log["y"] = log.b + 3 * log.t + rng.normal(size=len(log))
    policy, cost = learn(log, outcomes=["cost"], **settings), np.exp(NEW.a)
    assert not policy.recommend(NEW, budget={"cost": 0}).treat.any()
    for budget in (60, 1_000):
        plan = policy.recommend(NEW, budget={"cost": budget})
        spend = policy.spend(plan, prob=0.99).loc["cost"]
        assert plan.effect_cost.min() > 0
        assert 0.5 * budget < cost[plan.treat].sum() < 1.1 * budget
        assert spend.lower < cost[plan.treat].sum() < spend.upper


@pytest.mark.slow
def test_a_saving_that_is_real_pays_for_other_rows():
    rng, log = subjects(2_000)
    log["t"] = rng.integers(2, size=len(log))
    log["cost"] = 5 + log.t * np.sign(log.a) + 0.3 * rng.normal(size=len(log))
    policy = learn(log.assign(y=log.t + 0.3 * rng.normal(size=len(log))), outcomes=["cost"])
    plan = policy.recommend(NEW, budget={"cost": 0})
    assert plan.treat.mean() > 0.85
    assert policy.spend(plan[plan.effect_cost < 0]).sd["cost"] == np.inf


@pytest.fixture(scope="module")
def two_arms():
    rng, log = subjects(2_500)
    log["t"] = rng.choice(["none", "call", "mail"], len(log))
    log = log.assign(calls=(log.t == "call") * 1.0, mails=(log.t == "mail") * 1.0)
    log["y"] = log.calls * (2 + 0.5 * log.a) + log.mails * (1 + 0.3 * log.a + 0.2 * log.b)
    log["y"] += 0.5 * rng.normal(size=len(log))
    return learn(log, control="none", outcomes=["calls", "mails"])


def best_total(gain, uses, room):
    one_each = sparse.kron(sparse.eye_array(len(gain)), np.ones((1, gain.shape[1])))
    sides = sparse.vstack([sparse.csr_array(np.reshape(uses, (len(uses), -1))), one_each])
    return -linprog(-gain.ravel(), sides, [*room, *np.ones(len(gain))]).fun


@pytest.mark.slow
@pytest.mark.parametrize("share", [1.0, 0.25])
def test_limits_are_met_together_in_any_order_as_a_linear_program_would(two_arms, share):
    budget = {"calls": 150, "mails": 600}
    plan = two_arms.recommend(NEW, budget=budget, share=share)
    turned = two_arms.recommend(NEW, budget=dict(reversed(budget.items())), share=share)
    pd.testing.assert_frame_equal(plan, turned)
    each = [two_arms.recommend(NEW, candidates=[arm]) for arm in ("call", "mail")]
    gain, *uses = (
        np.column_stack([own[name] for own in each])
        for name in ("score", "effect_calls", "effect_mails")
    )
    best = best_total(gain, [*uses, np.ones_like(gain)], [150, 600, share * len(NEW)])
    assert 0.98 * best < plan.score[plan.treat].sum() <= best * (1 + 1e-6)
    assert plan.treat.mean() <= share


def test_an_arm_that_never_has_a_cost_is_free_under_a_budget_of_nothing(two_arms):
    plan = two_arms.recommend(NEW, budget={"calls": 0})
    assert plan.treat.mean() > 0.9
    assert set(plan.candidate[plan.treat]) == {"mail"}


@pytest.mark.parametrize(("budgets", "tied"), [(1, False), (2, False), (4, False), (2, True)])
def test_prices_and_settlement_reach_the_linear_programs_value(budgets, tied):
    rng = np.random.default_rng(budgets)
    shape = (1 if tied else 3_000, 4)
    gain, uses = rng.gamma(2, size=shape), rng.gamma(1, size=(budgets, *shape))
    gain, uses = np.broadcast_to(gain, (3_000, 4)), np.broadcast_to(uses, (budgets, 3_000, 4))
    room, rows = rng.uniform(200, 600, budgets), np.arange(3_000)

    def plan(prices):
        net = gain - np.tensordot(prices, uses, 1)
        best, treat = net.argmax(1), net.max(1) > 0
        return gain[rows, best] * treat, (uses[:, rows, best] * treat).T

    search = PriceSearch(lambda prices: plan(prices)[1].sum(0), budgets)
    trials = search.around(room)
    plans = [plan(search.prices[trial]) for trial in trials]
    value, use = (np.stack(part, 1) for part in zip(*plans, strict=True))
    value, use = (np.concatenate([0 * part[:, :1], part], 1) for part in (value, use))
    value, use, unit = value.ravel(), use.reshape(-1, budgets), rows.repeat(1 + len(plans))
    chosen = settle(Problem(unit, value, sparse.csr_array(use), np.ones(3_000), room))
    assert (use[chosen].sum(0) <= room).all()
    assert value[chosen].sum() > 0.995 * best_total(gain, uses, room)


def test_caution_grows_with_doubt_and_follows_the_budget():
    curve = SpendCurve(predicted=(0.1, 1.0), ratio=(2.0, 0.9), sd=(0.0, 0.0))
    assert curve.caution(0.01) == curve.caution(0.2) == 2
    assert curve.caution(5) == 1
    assert SpendCurve(sd=(0.5,)).caution(1) == pytest.approx((1 + 1.645 * 0.5) / 1.1, 1e-3)
