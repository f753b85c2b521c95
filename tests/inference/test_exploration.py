"""The chances that `explore` reports, and the logs that it makes."""

import numpy as np
import pytest
from fixtures.campaign import ARMS, NEW, effect, learn, subjects
from fixtures.tables import ctpm, make_log
from pandas.testing import assert_frame_equal

import causal_ppl as cp

CHANCES = {name: name for name in ("propensity", "candidate_propensity")}
MANY = subjects(30_000, seed=2)


def assert_stands_for_all(is_logged, chance, share=1.0):
    """Rows that got an action, weighted by its chance, stand for all who might have."""
    weight = np.where(is_logged, 1 / chance, 0)
    assert abs(weight.mean() - share) < 4 * weight.std() / len(weight) ** 0.5 < 0.5


@pytest.mark.parametrize(
    "limits", [{}, {"share": 0.3}, {"budget": {"cost": 5_000}, "capacity": {"visit": 600}}], ids=str
)
def test_the_chances_are_those_of_the_draw(channels, limits):
    plan = channels.recommend(MANY, explore=0.3, **limits)
    assert_stands_for_all(~plan.treat, 1 - plan.propensity)
    for arm in ARMS:
        chance = plan.propensity * plan.candidate_propensity
        assert_stands_for_all(plan.treat & (plan.candidate == arm), chance)


def test_with_no_exploring_every_chance_is_zero_or_one(channels):
    plan = channels.recommend(NEW, explore=0, share=0.3)
    assert plan.treat.equals(channels.recommend(NEW, share=0.3).treat)
    assert (plan.propensity == plan.treat).all()


def test_tied_subjects_get_true_chances_too(channels):
    plan = channels.recommend(MANY.assign(a=1.0, b=0.0, region="west"), explore=0.3, share=0.4)
    assert plan.treat.sum() == 12_000
    assert_stands_for_all(plan.treat, plan.propensity)
    assert_stands_for_all(~plan.treat, 1 - plan.propensity)


def test_ineligible_rows_have_no_chance_and_seeds_give_other_draws(channels):
    plan, same, other = (
        channels.recommend(NEW, explore=0.5, eligible=NEW.a > 0, random_state=seed)
        for seed in (1, 1, 2)
    )
    assert not plan.propensity[NEW.a <= 0].any()
    assert not plan.treat[NEW.a <= 0].any()
    assert_frame_equal(plan, same)
    assert (plan.treat != other.treat).any()


@pytest.mark.slow
def test_the_next_log_goes_straight_back_into_evaluate_and_fit(channels):
    rows = MANY[:4_000]
    plan = channels.recommend(rows, explore=0.4, share=0.5)
    log = rows.join(plan).assign(t=plan.candidate.where(plan.treat, "none"))
    log["y"] = log.b + effect(log, log.t) + 0.5 * np.random.default_rng(0).normal(size=len(log))

    def profit(policy):
        best = policy.recommend(rows).query("treat").candidate
        return (effect(rows.loc[best.index], best) - best.map(ARMS)).sum() / len(rows)

    value = channels.evaluate(log, prob=0.99, **CHANCES).loc["learned", "objective"]
    assert value.lower < profit(channels) < value.upper < value.lower + 0.5
    assert profit(learn(log, **CHANCES)) > 0.97 * profit(channels)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["continuous", "whole", "on a bound"])
def test_a_dose_has_a_density_over_its_logged_range(kind):
    log, rng = make_log(400), np.random.default_rng(0)
    dose = rng.uniform(0, 40, len(log))
    log["discount"] = {"continuous": dose, "whole": dose.round(), "on a bound": dose.clip(10)}[kind]
    policy = ctpm(dose="discount").fit(log.assign(sales=log.sales + log.mailed * dose / 40))
    new = make_log(20_000, seed=1)
    plan = policy.recommend(new, explore=0.5, budget={"cost": 12_000})
    assert plan.effect_cost[plan.treat].sum() <= 12_000
    for low in (10.5, 25.5):
        inside = plan.treat & plan.dose.between(low, low + 10)
        assert_stands_for_all(inside, 10 * plan.propensity * plan.dose_propensity)
    assert (plan.dose % 1 == 0).all() == (kind == "whole")
    logged = new.assign(mailed=plan.treat * 1, discount=plan.dose).join(
        plan.filter(like="propensity")
    )
    value = policy.evaluate(
        logged[:3_000], propensity="propensity", dose_propensity="dose_propensity"
    )
    assert np.isfinite(value.sd["learned", "objective"])


@pytest.mark.slow
@pytest.mark.parametrize("control", [None, 0.125])
def test_with_no_untreated_arm_the_dose_carries_the_whole_chance(control):
    log = make_log(300).eval("sales = sales + 4 * discount * (age > 45)")
    policy = ctpm(
        treatment=None, dose="discount", control=control, maximize=cp.Effect("sales")
    ).fit(log)
    plan = policy.recommend(make_log(10_000, seed=1), explore=0.4)
    for dose in (0.125, 0.25, 0.5):
        assert_stands_for_all(plan.dose == dose, plan.dose_propensity)
