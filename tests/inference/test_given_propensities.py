"""Given propensities are held against the log, at fit and later."""

import numpy as np
import pandas as pd
import pytest
from fixtures.tables import ctpm, make_log, nester

import causal_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

LOG = make_log(2000)
OLD = LOG.age > 45


def mailed_with(chance, seed=0, log=LOG):
    """The effect is 1, and age confounds it wherever it sets the chance."""
    rng = np.random.default_rng(seed + 9)
    mailed = (rng.random(len(log)) < chance) * 1
    sales = log.age / 10 + mailed + rng.normal(size=len(log))
    return log.assign(mailed=mailed, p=chance, sales=sales)


@pytest.mark.parametrize("make", [nester, ctpm])
@pytest.mark.parametrize(
    ("truth", "given", "message"),
    [
        (0.2, 0.5, r"2,000 rows, the assumed chance of mailed = . is 0.5 .* share is 0.(18|81)"),
        (np.where(OLD, 0.8, 0.2), 0.5, "'age' helps to pick out"),
        (np.where(OLD ^ (LOG.spend > 1000), 0.9, 0.1), 0.5, "helps to pick out"),
        (0.5, np.where(LOG.index % 2, 0.8, 0.2), "with like chances"),
    ],
    ids=["overall", "covariate", "interaction", "band"],
)
def test_a_contradicted_propensity_is_refused_with_both_shares(make, truth, given, message):
    with pytest.raises(ValueError, match=message):
        make(propensity="p").fit(mailed_with(truth).assign(p=given))


def test_the_usual_slips_are_named():
    log = mailed_with(np.where(OLD, 0.1, 0.4))
    for wrong, name in (
        (log.p.where(log.mailed == 1, 1 - log.p), "logged arm"),
        (1 - log.p, "control"),
    ):
        with pytest.raises(ValueError, match=f"looks like the chance of the {name}"):
            nester(propensity="p").fit(log.assign(p=wrong))


def test_small_and_chance_gaps_pass():
    assert nester(propensity=0.5).fit(mailed_with(0.46, log=make_log(50_000))).n_rows_ == 50_000
    for seed in range(10):
        assert nester(propensity=0.5).fit(mailed_with(0.5, seed, make_log(100))).n_rows_ == 100
    shops = LOG.assign(shop=LOG.index % 10, mailed=(LOG.index % 10 < 2) * 1)
    assert nester(propensity=0.5, cluster="shop").fit(shops).n_rows_ == len(LOG)
    thinned = LOG[(LOG.mailed == 1) | (LOG.index % 5 == 0)].assign(w=lambda t: 5 - 4 * t.mailed)
    assert nester(propensity=0.5, weights="w").fit(thinned).n_rows_ == len(thinned)


def test_chances_by_arm_are_checked_for_each_arm():
    with pytest.raises(ValueError, match=r"offer = 1[23] is 0.[16]"):
        nester(treatment="offer", control=11, propensity={12: 0.6, 13: 0.1}).fit(LOG)


@pytest.mark.parametrize(
    "settings",
    [
        {"candidate": "skewed", "candidate_propensity": "uniform"},
        {"candidate": "targeted", "candidate_propensity": "uniform"},
        {"candidate": "offer", "candidate_propensity": 0.8},
        {"candidate": "offer", "candidate_propensity": "joint"},
        {"dose": "squared", "dose_propensity": "uniform"},
        {"dose": "even", "dose_propensity": 0.3},
    ],
)
def test_contradicted_chances_of_candidates_and_doses_are_refused(settings):
    even = np.random.default_rng(0).random(len(LOG))
    log = LOG.assign(
        skewed=even < 0.2, targeted=OLD, joint=0.15 + even / 30, even=even, squared=even**3
    )
    with pytest.raises(ValueError, match=r"contradicts (candidate|dose)_propensity"):
        ctpm(**settings).fit(log)


@pytest.fixture(scope="module")
def targeted():
    later = make_log(3000, seed=1)
    return mailed_with(np.where(later.age > 45, 0.85, 0.15), 1, later)


@pytest.mark.slow
def test_a_constant_is_checked_on_a_later_log_and_evaluate_takes_that_logs_own(targeted):
    model, policy = (make(propensity=0.5).fit(mailed_with(0.5)) for make in (nester, ctpm))
    for call in (model.average_effect, model.heterogeneity, policy.evaluate, policy.curves):
        with pytest.raises(ValueError, match=r"contradicts propensity=0.5.*`evaluate`"):
            call(targeted)
    row = policy.evaluate(targeted, propensity="p").loc["everyone", "sales"]
    assert abs(row.estimate - 1) < 3 * row.sd < 0.25
    with pytest.raises(ValueError, match=r"contradicts propensity=0\.1"):
        policy.evaluate(targeted, propensity=0.1)
    with pytest.raises(ValueError, match="needs `data`"):
        policy.evaluate(propensity=0.5)


def test_learned_chances_are_learned_again_on_a_log_that_was_assigned_otherwise(targeted):
    model = nester().fit(mailed_with(0.5))
    shifted = targeted.assign(sales=targeted.sales + 3 * (targeted.age > 45))
    with pytest.warns(cp.CausalWarning, match="not assigned as the fitted"):
        row = model.average_effect(shifted).iloc[0]
    assert abs(row.estimate - 1) < 3 * row.sd < 0.3


@pytest.mark.slow
def test_evaluate_takes_a_later_logs_chances_of_candidates():
    rng, later = np.random.default_rng(0), make_log(3000, seed=1)
    later["offer"] = rng.choice([11, 12, 13], len(later), p=[0.7, 0.2, 0.1])
    later["q"] = later.offer.map({11: 0.7, 12: 0.2, 13: 0.1})
    later["sales"] += 2 * later.mailed * (later.offer == 13)  # which the fit never saw
    policy = ctpm(candidate="offer", candidate_propensity="uniform", propensity=0.5).fit(LOG)
    plans = {"13": pd.DataFrame({"treat": True, "candidate": 13}, later.index)}
    row = policy.evaluate(later, compare=plans, candidate_propensity="q").loc["13", "sales"]
    assert abs(row.estimate - 3.5) < 3 * row.sd < 0.7
    with pytest.raises(ValueError, match="contradicts candidate_propensity='uniform'"):
        policy.evaluate(later)
