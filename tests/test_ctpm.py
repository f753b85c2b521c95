"""CTPM's decisions and values, against markets whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from arviz_stats.base import array_stats
from pyro import poutine

import causal_ppl as cp
from causal_ppl.inference.assignment.weights import pareto_k
from causal_ppl.inference.policy.curves import top_share
from causal_ppl.models import PolicyFactor

PROFIT = cp.Effect("revenue") - cp.Effect("cost")


def fit(market, log=None, **settings):
    settings = {"maximize": PROFIT, "restarts": 1, "progress": False} | market.roles | settings
    return cp.CTPM(**settings).fit(market.log if log is None else log, candidates=market.candidates)


def fresh(name, n=4000):
    return cp.datasets.make_market(name, n, random_state=1).log


def profit(market, rows, plan):
    revenue, cost = market.effects(rows, plan).mean()
    return revenue - cost


def share_of_oracle(market, rows, plan, budget=None):
    return profit(market, rows, plan) / profit(market, rows, market.oracle(rows, budget)[0])


def within(row, truth, errors=3.5):
    return abs(row.estimate - truth) <= errors * row.sd < np.inf


@pytest.fixture(scope="module")
def simple():
    market = cp.datasets.make_market("simple", 3000)
    return market, fit(market), fresh("simple")


@pytest.fixture(scope="module")
def offers():
    market = cp.datasets.make_market("smooth", 8000)
    return market, fit(market), fresh("smooth", 1500)


@pytest.fixture(scope="module")
def peaked():
    market = cp.datasets.make_market("dose_peaked", 4000)
    return market, fit(market, dose_likelihood="sigmoid"), fresh("dose_peaked", 8000)


@pytest.mark.parametrize("case", ["simple", "offers", "peaked"])
def test_the_plan_gets_most_of_the_oracles_value(case, request):
    market, policy, new = request.getfixturevalue(case)
    assert share_of_oracle(market, new, policy.recommend(new)) > 0.75


@pytest.mark.parametrize("case", ["simple", "peaked"])
def test_the_value_is_that_of_the_recommended_plan(case, request):
    market, policy, new = request.getfixturevalue(case)
    table = policy.evaluate(new, share=0.4)
    assert within(
        table.loc["learned", "objective"], profit(market, new, policy.recommend(new, share=0.4))
    )
    for name in ("learned", "random"):
        assert table.estimate[name, "share"] == pytest.approx(0.4)
    assert table.lower["learned - random", "objective"] > 0


def test_recommendations_read_nothing_that_came_after_treatment(offers):
    market, policy, new = offers
    pd.testing.assert_frame_equal(policy.recommend(new), policy.recommend(new[market.covariates]))


def test_a_tighter_budget_changes_doses_and_candidates_and_is_met(offers):
    market, policy, new = offers
    free = policy.recommend(new)
    budget = free.effect_cost[free.treat].sum() / 4
    tight = policy.recommend(new, budget={"cost": budget})
    assert tight.effect_cost[tight.treat].sum() == pytest.approx(budget, rel=0.04)
    assert market.effects(new, tight).cost.sum() == pytest.approx(budget, rel=0.1)
    assert tight.dose[tight.treat].mean() < free.dose[tight.treat].mean()
    assert (tight.candidate != free.candidate)[tight.treat].any()
    assert share_of_oracle(market, new, tight, budget) > 0.7
    assert not policy.recommend(new, budget={"cost": 0}).treat.any()


def test_share_is_a_cap_for_a_sum_and_keeps_the_best_rows(simple):
    _, policy, new = simple
    assert policy.recommend(new, share=1.0).treat.equals(policy.recommend(new).treat)
    plan = policy.recommend(new, share=0.1)
    assert plan.treat.sum() == 400
    # The policy's factors have some say, so rows near the margin may change places.
    assert plan.score[plan.treat].sum() > 0.99 * plan.score.nlargest(400).sum()


def test_share_and_budget_hold_together(offers):
    _, policy, new = offers
    plan = policy.recommend(new, share=0.2, budget={"cost": 120})
    assert plan.treat.mean() <= 0.2
    assert 100 < plan.effect_cost[plan.treat].sum() <= 120 * 1.04


def test_a_users_plan_is_valued_like_our_own(simple):
    market, policy, new = simple
    plans = {"same": policy.recommend(new), "rule": pd.DataFrame({"treat": new.x1 > 0})}
    table = policy.evaluate(new, compare=plans).xs("objective", level="quantity")
    assert table.loc["learned - same", ["estimate", "sd"]].tolist() == [0, 0]
    assert within(table.loc["rule"], profit(market, new, plans["rule"]))


def test_fitted_rows_are_valued_on_the_holdout_alone(simple):
    market, policy, _ = simple
    pd.testing.assert_frame_equal(policy.evaluate(market.log), policy.evaluate())
    assert policy.evaluate().ess.max() < len(market.log) / 3


def test_a_new_candidate_is_judged_by_its_features_and_marked(offers):
    market, policy, new = offers
    favourite = policy.recommend(new).candidate.mode()[0]
    catalogue = market.candidates.loc[[favourite] * 2].set_axis(["twin", "alien"])
    catalogue.loc["alien"] = 50.0
    plan = policy.recommend(new, candidates=catalogue)
    assert set(plan.candidate.dropna()) == {"twin"}
    assert plan.model_only[plan.treat].all()
    assert set(policy.recommend(new, candidates=[favourite], doses=[0.5]).dose.dropna()) == {0.5}


def test_a_value_that_the_log_cannot_support_has_no_interval(peaked):
    _, policy, new = peaked
    with pytest.warns(cp.CausalWarning, match="cannot support"):
        table = policy.evaluate(
            new, compare={"beyond": pd.DataFrame({"treat": True, "dose": 3.0}, new.index)}
        )
    assert table.upper["beyond", "objective"] == np.inf
    assert not table.supported["beyond", "objective"]


def test_curves_end_at_treating_everyone_and_beat_a_random_ranking(simple):
    _, policy, new = simple
    curves = policy.curves(new)
    everyone = policy.evaluate(new).estimate["everyone", "objective"]
    assert curves.table.estimate[1.0, "objective"] == pytest.approx(everyone)
    assert curves.table.lower[0.2, "atetp"] > curves.table.upper[1.0, "atetp"]
    assert curves.areas.lower["c_auc"] > 0.5


def test_tied_scores_share_their_place():
    inside = top_share(torch.tensor([2.0, 1, 1, 0]), torch.ones(4), 0.5)
    assert inside.tolist() == [1, 0.5, 0.5, 0]


def test_pareto_k_recovers_a_known_tail():
    weights = torch.tensor(np.random.default_rng(0).random(50_000) ** -0.8)
    assert pareto_k(weights.numpy()) == pytest.approx(0.8, abs=0.2)


def test_dose_response_agrees_with_recommend_and_embeddings_with_its_match(offers):
    _, policy, new = offers
    plan = policy.recommend(new)
    response = policy.dose_response(new.head(1)).estimate
    assert response[0, plan.dose[0], "revenue"] == pytest.approx(plan.effect_revenue[0], abs=1e-4)
    subjects, candidates = policy.embed(new)
    closest = (subjects @ candidates.T).rank(axis=1, pct=True)
    assert np.mean([closest.at[row, offer] for row, offer in plan.candidate.dropna().items()]) > 0.7


@pytest.mark.slow
def test_the_policy_is_a_pyro_model_whose_factor_prefers_the_fitted_weights(simple):
    """With weighting alone the weights decide everything, so random ones must do far worse."""
    model = fit(simple[0], estimator="ipw", propensity="p_treated").model_

    def factor(params):
        trace = poutine.trace(poutine.condition(model, params)).get_trace()
        return float(trace.nodes["objective"]["fn"].log_factor)

    generator = torch.Generator().manual_seed(0)
    drawn = [
        factor(
            {
                k: v.flatten()[torch.randperm(v.numel(), generator=generator)].view_as(v)
                for k, v in model.params.items()
            }
        )
        for _ in range(20)
    ]
    assert factor(model.params) > max(drawn)
    assert factor(model.params) > np.mean(drawn) + 2 * np.std(drawn)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["doubly_robust", "ipw"])
def test_where_treatment_and_dose_do_nothing_no_gain_is_reported(estimator):
    market = cp.datasets.make_market("no_effect", 2000)
    policy = fit(market, maximize=cp.Effect("revenue", per="treated"), estimator=estimator)
    assert policy.evaluate(share=0.3, prob=0.995).lower["learned", "objective"] <= 0
    table = policy.evaluate(fresh("no_effect", 10_000), share=0.3)
    assert within(table.loc["learned", "objective"], 0, 3)


@pytest.mark.slow
def test_weighting_alone_learns_whom_to_treat(simple):
    market, _, new = simple
    policy = fit(market, estimator="ipw", propensity="p_treated")
    plan = policy.recommend(new)
    assert share_of_oracle(market, new, plan) > 0.5
    assert within(policy.evaluate(new).loc["learned", "objective"], profit(market, new, plan))


def test_dollars_and_cents_give_one_policy(simple):
    market, policy, new = simple
    cents = fit(
        market, market.log.assign(revenue=100 * market.log.revenue, cost=100 * market.log.cost)
    )
    np.testing.assert_allclose(
        cents.recommend(new).score, 100 * policy.recommend(new).score, atol=0.1
    )


@pytest.mark.slow
def test_a_ratio_needs_a_limit_takes_it_in_full_and_beats_random(simple):
    market, _, new = simple
    ratio = cp.Effect("cost", per="treated") / cp.Effect("revenue", per="treated")
    policy = fit(market, maximize=None, minimize=ratio)
    with pytest.raises(ValueError, match="share"):
        policy.recommend(new)
    plan = policy.recommend(new, share=0.3)
    revenue, cost = market.effects(new, plan).sum()
    everyone = market.effects(new, plan.assign(treat=True)).sum()
    assert plan.treat.mean() == 0.3
    assert 0 < cost / revenue < 0.5 * everyone.cost / everyone.revenue
    assert within(policy.evaluate(new, share=0.3).loc["learned", "objective"], cost / revenue)
    spent = policy.recommend(new, budget={"cost": 500})
    assert spent.effect_cost[spent.treat].sum() == pytest.approx(500, rel=0.04)


def test_objectives_refuse_bare_numbers_and_print_as_written():
    with pytest.raises(TypeError, match="Cost"):
        cp.Effect("y") - 0.1
    objective = cp.Effect("q") * (cp.Effect("r") - 3 * cp.Cost(0.1))
    assert repr(objective) == "Effect('q') * (Effect('r') - 3 * Cost(0.1))"
    assert not objective.is_linear


@pytest.mark.slow
def test_policy_covariates_are_all_that_recommend_reads(simple):
    market, policy, new = simple
    kept = [market.covariates[1]]
    plan = fit(market, policy_covariates=kept).recommend(new[kept])
    assert (
        0.7
        < share_of_oracle(market, new, plan)
        < share_of_oracle(market, new, policy.recommend(new))
    )


class Capped(PolicyFactor):
    def log_weight(self, params, embedding, choice):
        return -1e3 * (choice.dose > 0.3)


def test_a_users_factor_joins_the_chain():
    market = cp.datasets.make_market("dose_peaked", 600)
    assert fit(market, factors=[Capped()]).recommend(market.log).dose.max() < 0.35


def shoppers(n=3000):
    rng = np.random.default_rng(0)
    return rng, pd.DataFrame({"x": rng.normal(size=n), "risk": rng.choice(["low", "high"], n)})


def learn(log, **settings):
    return cp.CTPM(covariates=["x", "risk"], restarts=1, progress=False, **settings).fit(log)


def test_several_arms_act_as_candidates_with_their_own_costs():
    rng, log = shoppers()
    log["arm"] = rng.choice(["none", "mail", "call"], len(log))
    log["y"] = (
        (log.arm == "mail") * 1.0
        + (log.arm == "call") * (2 + 2 * log.x)
        + rng.normal(size=len(log))
    )
    objective = cp.Effect("y") - cp.Cost({"mail": 0.2, "call": 1.2})
    policy = learn(
        log,
        treatment="arm",
        control="none",
        maximize=objective,
        propensity={"mail": 1 / 3, "call": 1 / 3},
    )
    plan = policy.recommend(log)
    assert (plan.candidate == np.where(log.x > 0, "call", "mail")).mean() > 0.9
    limited = policy.recommend(log, budget={"cost": 400})
    assert 395 < limited.effect_cost[limited.treat].sum() <= 400 + 1e-3


@pytest.fixture(scope="module")
def prices():
    """No untreated arm; each class saw its own range of rates, and higher is always better."""
    rng, log = shoppers()
    log["rate"] = np.where(log.risk == "low", 2, 5) + rng.uniform(0, 4, len(log))
    log["y"] = 0.5 * log.rate + log.x + rng.normal(size=len(log))
    return log


@pytest.mark.slow
def test_with_no_untreated_arm_doses_stay_in_each_classs_range(prices):
    policy = learn(prices, dose="rate", maximize=cp.Effect("y"))
    plan = policy.recommend(prices)
    assert plan.treat.all()
    assert plan.dose[prices.risk == "low"].between(5, 6).all()
    assert plan.dose[prices.risk == "high"].between(8, 9).all()
    assert within(policy.evaluate().loc["learned", "y"], 0.5 * (plan.dose - prices.rate).mean())
    with pytest.raises(ValueError, match="share"):
        policy.recommend(prices, share=0.5)
    capped = policy.recommend(prices, budget={"y": prices.y.sum()})
    assert capped.dose.mean() == pytest.approx(prices.rate.mean(), abs=0.15)


@pytest.mark.slow
def test_a_control_dose_is_the_baseline_and_few_levels_stay_levels():
    rng, log = shoppers()
    log["pills"] = rng.choice([10, 20, 40], len(log))
    log["y"] = log.x * (log.pills - 10) / 10 + rng.normal(size=len(log))
    policy = learn(
        log, dose="pills", control=10, maximize=cp.Effect("y"), dose_propensity="uniform"
    )
    plan = policy.recommend(log)
    assert set(plan.dose[plan.treat]) <= {20, 40}
    assert (plan.treat == (log.x > 0)).mean() > 0.95
    assert within(policy.evaluate().loc["learned", "y"], 3 * log.x.clip(lower=0).mean())


@pytest.mark.slow
@pytest.mark.parametrize("known", [False, True])
def test_doses_piled_on_a_bound_are_valued_without_bias(known):
    market, new = cp.datasets.make_market("dose_bound", 1000), fresh("dose_bound", 30_000)
    policy = fit(
        market, **({"propensity": "p_treated", "dose_propensity": "p_dose"} if known else {})
    )
    plans = {
        str(dose): pd.DataFrame({"treat": True, "dose": dose}, new.index)
        for dose in (0.0, 0.4, 1.0)
    }
    table = policy.evaluate(new, compare=plans)
    for name, plan in plans.items():
        assert within(table.loc[name, "objective"], profit(market, new, plan))


@pytest.mark.slow
def test_given_pairs_are_ranked_and_each_subject_gets_one():
    rng, log = shoppers()
    log["person"], log["distance"] = np.arange(len(log)) // 3, rng.uniform(size=len(log))
    log["shown"] = rng.random(len(log)) < 0.5
    log["y"] = log.shown * (4 - 3 * log.distance) + rng.normal(size=len(log))
    policy = learn(
        log,
        treatment="shown",
        pair_features=["distance"],
        subject="person",
        maximize=cp.Effect("y"),
    )
    chosen = log[policy.recommend(log).treat]
    assert chosen.person.is_unique
    assert chosen.index.isin(log.groupby("person").distance.idxmin()).mean() > 0.9


def test_a_dose_that_the_candidate_determines_is_refused():
    market = cp.datasets.make_market("smooth", 500)
    log = market.log.assign(dose=market.log.offer.str[-1].astype(float))
    with pytest.raises(ValueError, match="determines 'dose'"):
        fit(market, log)


@pytest.mark.parametrize("rows", [30, 200, 5_000])
def test_pareto_k_is_the_one_that_arviz_reports(rows):
    weights = np.random.default_rng(rows).lognormal(size=rows)
    assert pareto_k(weights) == pytest.approx(array_stats.psislw(-np.log(weights))[1], abs=1e-3)


def test_pareto_k_is_finite_where_weights_tie_at_the_start_of_the_tail():
    weights = np.sort(np.random.default_rng(0).lognormal(size=45))
    weights[-10:-7] = weights[-10]
    assert np.isfinite(pareto_k(weights))
