"""Censored and missing outcomes: right means, whichever model is wrong."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import causal_ppl as cp
from causal_ppl.inference.estimation.completion import completed

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")
ROLES = {"treatment": "t", "outcome": "days", "covariates": ["x0", "x1"], "progress": False}
TIMES = ROLES | {"event": "left", "horizon": 8}


def rate(rows, t):
    return 0.2 * np.exp(0.7 * rows.x0 - t * (0.3 + 0.7 * (rows.x1 > 0)))


def mean_days(rows, t):
    return -np.expm1(-8 * rate(rows, t)) / rate(rows, t)


def churn(count=3_000, seed=0, whole=False):
    """The treated who would stay longest are lost to follow-up first."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(count, 2))).add_prefix("x")
    rows["t"] = rng.binomial(1, expit(rows.x0 / 2))
    time = rng.exponential(1 / rate(rows, rows.t))
    end = rng.exponential(12 * np.exp(rows.t * (0.5 * rows.x0 - 0.3)))
    time, end = (np.ceil(own) if whole else own for own in (time, end))
    return rows.assign(days=np.minimum(time, end), left=time <= end, truth=time)


LOG = churn()


@pytest.fixture(scope="module")
def model():
    return cp.NESTER(**TIMES).fit(LOG)


def near(table, truth):
    return (np.abs(table.estimate - truth) < 3 * table.sd).all()


def test_effects_are_on_the_mean_time_up_to_the_horizon(model):
    truth = mean_days(LOG, 1) - mean_days(LOG, 0)
    average, found = model.average_effect(), model.effect(LOG)
    assert near(average, truth.mean()) and average.sd.item() < 0.15
    assert near(model.average_effect(by=LOG.x1 > 0), truth.groupby(LOG.x1 > 0).mean().to_numpy())
    assert np.sqrt(np.mean((found.estimate - truth) ** 2)) < truth.std() / 2
    assert truth.between(found.lower, found.upper).mean() > 0.85
    assert not near(average, LOG.groupby("t").days.mean().diff()[1])
    assert "log hazard(days)" in str(model.program_) and "x1" in str(model.explain())


def test_survival_curves_are_adjusted_and_never_rise(model):
    curves = model.survival_curves()
    truth = [np.exp(-time * rate(LOG, t)).mean() for t, time in curves.index]
    assert near(curves, np.array(truth)) and curves.sd.max() < 0.02
    assert (curves.estimate.groupby("t").diff().dropna() <= 0).all()
    assert len(cp.plot.survival(model).lines) == 2
    with pytest.raises(ValueError, match="from 0 to the horizon"):
        model.survival_curves(times=[9])


@pytest.mark.parametrize("whole", [False, True])
def test_completed_times_have_the_right_mean_if_either_model_is_right(whole):
    fit = cp.NESTER(**TIMES, program="tarnet").fit(churn(6_000, whole=whole))
    new, mixture = churn(100_000, 1, whole), fit._analysis.fitted.models.main
    log, family = fit.encode(new), mixture.family
    slow = replace(family, cumulative=tuple(h / 3 for h in family.cumulative))

    def bias(own):
        return abs(float(completed(own, log, log.y[:, 0]).mean()) - new.truth.clip(upper=8).mean())

    assert bias(mixture) < 0.02
    assert max(bias(replace(mixture, family=slow)), bias(replace(mixture, loss=None))) < 0.06
    assert bias(replace(mixture, family=slow, loss=None)) > 0.15


def test_with_no_censoring_the_completed_time_is_the_time(model):
    rows = LOG.assign(days=LOG.truth, left=True)
    log, mixture = model.encode(rows), replace(model._analysis.fitted.models.main, loss=None)
    torch.testing.assert_close(completed(mixture, log, log.y[:, 0]), log.y[:, 0].clamp(max=8))


@pytest.mark.slow
def test_the_chance_of_reaching_the_horizon_with_ties_arms_weights_and_clusters():
    rows = churn(2_000, whole=True)
    rows["arm"] = rows.t.map({0: "none", 1: "call"}).mask(
        rows.t.eq(1) & (rows.index % 2 == 0), "mail"
    )
    rows = rows.assign(shop=rows.index % 50, w=1 + 2 * (rows.x1 > 0))
    roles = {"treatment": "arm", "control": "none", "cluster": "shop", "weights": "w"}
    fit = cp.NESTER(**TIMES | roles, measure="survival").fit(rows)
    truth = [np.average(np.exp(-8 * rate(rows, t)), weights=rows.w) for t in (0, 1, 1)]
    assert near(fit.average_outcome(), np.array(truth))
    ends = fit.survival_curves(times=[8])
    np.testing.assert_allclose(ends.estimate, fit.average_outcome().estimate)
    assert (fit.average_effect(scale="odds_ratio").lower > 1).all()
    assert fit.predict(rows, "call").estimate.between(0, 1).all()


@pytest.mark.slow
def test_a_dose_changes_the_time():
    rng, rows = np.random.default_rng(0), churn(1_500)
    rows["t"] = rng.uniform(0, 1, len(rows))
    time, end = rng.exponential(1 / rate(rows, rows.t)), rng.exponential(15, len(rows))
    fit = cp.NESTER(**TIMES).fit(rows.assign(days=np.minimum(time, end), left=time <= end))
    truth = np.array([mean_days(rows, dose).mean() for dose in (0.2, 0.8)])
    assert near(fit.average_outcome(doses=[0.2, 0.8]), truth)
    assert fit.average_slope().lower.item() > 0
    assert len(fit.survival_curves(times=[2, 4])) == 6


@pytest.mark.slow
def test_crossing_hazards_do_not_mislead_the_mean_effect():
    rng, rows = np.random.default_rng(0), churn(3_000)
    risky = np.where(rng.random(len(rows)) < 0.45, rng.exponential(0.3, len(rows)), 50.0)
    time = np.where(rows.t, risky, rng.exponential(7, len(rows)))
    fit = cp.NESTER(**TIMES).fit(rows.assign(days=time, left=1))
    truth = 0.45 * 0.3 + 0.55 * 8 + 7 * np.expm1(-8 / 7)
    assert near(fit.average_effect(), truth)
    found = fit.effect(rows)
    assert ((found.lower < truth) & (truth < found.upper)).mean() > 0.85


@pytest.mark.slow
def test_subjects_who_are_never_followed_far_get_no_confident_answer():
    rows = churn(2_000)
    end = np.where(rows.x1 > -0.8, np.random.default_rng(0).uniform(0, 0.5, len(rows)), 20)
    fit = cp.NESTER(**TIMES).fit(
        rows.assign(days=rows.truth.clip(upper=end), left=rows.truth <= end)
    )
    supported = fit.effect(rows).supported
    assert supported[rows.x1 > 0].mean() < 0.2 < 0.8 < supported[rows.x1 < -1].mean()
    assert np.isinf(fit.average_effect().sd.item())


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"days": LOG.days - 1}, {}, "negative times"),
        ({"days": LOG.days.mask(LOG.index == 3)}, {}, "'days'.*missing in 1 "),
        ({"left": LOG.left + 1}, {}, "must be 1 for an event.*2"),
        ({"left": LOG.left.map({True: "yes", False: "no"})}, {}, "must be 1 for an event"),
        ({"left": 0}, {}, "No row has an event"),
        ({}, {"horizon": 1_000}, "beyond the follow-up"),
        (
            {"days": LOG.days.clip(upper=3 + 9 * LOG.t), "left": LOG.left & (LOG.days < 3)},
            {},
            "no one with 't' = 0 is observed after 'days' = 3",
        ),
        ({}, {"horizon": None}, "needs both"),
        ({}, {"horizon": -1}, "positive number"),
        ({}, {"event": "x0"}, "given twice"),
        ({}, {"family": "count"}, "Leave `family` out"),
        ({}, {"measure": "median"}, "measure"),
    ],
)
def test_a_faulty_follow_up_is_refused_by_its_cause(change, settings, message):
    with pytest.raises(ValueError, match=message):
        cp.NESTER(**TIMES | settings).fit(LOG.assign(**change))


@pytest.mark.slow
def test_a_policy_treats_those_who_then_stay_longer(tmp_path):
    kept = cp.Effect("days", event="left", horizon=8)
    policy = cp.CTPM(treatment="t", covariates=["x0", "x1"], maximize=kept - cp.Cost(1.1))
    policy, new = policy.fit(churn(5_000)), churn(4_000, 1)
    gain, treat = mean_days(new, 1) - mean_days(new, 0) - 1.1, policy.recommend(new).treat
    assert (gain * treat).mean() > 0.8 * gain.clip(0).mean()
    assert near(policy.evaluate(new).loc[[("learned", "objective")]], (gain * treat).mean())
    assert "still followed" in str(policy.report())
    policy.save(tmp_path / "policy")
    assert_frame_equal(cp.load(tmp_path / "policy").evaluate(new), policy.evaluate(new))
    with pytest.raises(ValueError, match="must keep the `event`"):
        policy.reprice(maximize=cp.Effect("days"))


def survey(count=3_000, seed=0):
    """The effect is 1 on average, and the treated who gain most seldom answer."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(count, 2))).add_prefix("x")
    rows["t"] = rng.integers(2, size=count)
    days = rows.x1 + rows.t * (1 + rows.x0) + rng.normal(size=count)
    return rows.assign(days=days.where(rng.random(count) < expit(1 - 1.2 * rows.t * rows.x0)))


@pytest.mark.slow
def test_missing_outcomes_are_adjusted_for_only_when_asked():
    rows = survey()
    with pytest.raises(ValueError, match="missing='at_random'"):
        cp.NESTER(**ROLES).fit(rows)
    # This program cannot say that effects differ, so the model of who answers has to do the work.
    flat = cp.models.Add(cp.models.Constant(), cp.models.Affine(columns=["x1", "t"]))
    for settings in {}, {"program": flat}, {"program": flat, "outcome_model": LinearRegression()}:
        fit = cp.NESTER(**ROLES, missing="at_random", **settings).fit(rows)
        assert near(fit.average_effect(), 1 + rows.x0.mean()) and fit.n_rows_ == len(rows)
    assert not near(fit.average_effect(), rows.groupby("t").days.mean().diff()[1])
    with pytest.raises(ValueError, match="known for only 0 rows with 't' = 1"):
        fit.fit(rows.assign(days=rows.days.where(rows.t == 0)))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"estimator": "ipw"}, {"policy_covariates": ["x0"]}])
def test_a_policy_learns_from_missing_outcomes(settings):
    goal, new = cp.Effect("days") - cp.Cost(1), survey(seed=1)
    roles = {"treatment": "t", "covariates": ["x0", "x1"], "missing": "at_random"}
    policy = cp.CTPM(**roles, maximize=goal, **settings).fit(survey())
    gain = (new.x0 * policy.recommend(new).treat).mean()
    assert gain > 0.35 and near(policy.evaluate(new).loc[[("learned", "objective")]], gain)


def test_a_policy_marks_subjects_whose_outcomes_are_never_seen():
    rows = survey()
    rows["days"] = rows.days.where(rows.x1 < 1)
    roles = {"treatment": "t", "covariates": ["x0", "x1"], "missing": "at_random"}
    supported = cp.CTPM(**roles, maximize=cp.Effect("days")).fit(rows).recommend(rows).supported
    assert supported[rows.x1 > 1.3].mean() < 0.1 and supported[rows.x1 < 0.7].mean() > 0.9


@pytest.mark.slow
def test_a_before_and_after_difference_gives_the_two_period_effect():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(2_000, 3)), columns=["x0", "x1", "hidden"])
    rows["t"] = rng.binomial(1, expit(rows.x0 + rows.hidden))
    before = 3 * rows.hidden + rng.normal(size=len(rows))
    after = 3 * rows.hidden + rows.x0 + rows.t * (1 + rows.x0) + rng.normal(size=len(rows))
    truth = 1 + rows.x0[rows.t == 1].mean()
    change, level = (
        cp.NESTER(**ROLES).fit(rows.assign(days=y)).average_effect(target="treated")
        for y in (after - before, after)
    )
    assert near(change, truth) and change.sd.item() < 0.15
    assert not near(level, truth) and not near(change, 1.0)
