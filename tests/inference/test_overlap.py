"""Logs in which some or all subjects had no chance of one arm."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.models import Grammar

ROLES = {"treatment": "t", "covariates": ["a", "b"], "progress": False}
QUICK = Grammar(without=("exp", "kernel", "subset", "if"))


def logged(chance, seed=0, rows=2_000):
    """The effect is 1 where both columns are positive, and 4 elsewhere."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    table["p"] = chance(table.a, table.b) * 1.0
    table["t"] = (rng.random(rows) < table.p) * 1
    effect = np.where((table.a > 0) & (table.b > 0), 1, 4)
    return table.assign(y=table.a + effect * table.t + rng.normal(size=rows))


def nester(**settings):
    return cp.NESTER(**ROLES, outcome="y", grammar=QUICK, **settings)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda a, b: (a > 0) & (b > 0), r"everyone was treated where a > \S+ and b > "),
        (lambda a, b: (a > 0.5) | (b > 0.5), r"nobody was treated where a <= 0\.\d+ and b <= 0"),
        (lambda a, b: a + b > 0.3, "'[ab]', '[ab]'"),
        (lambda a, b: a * b > 0, "treated where"),
    ],
)
def test_a_rule_that_sets_every_treatment_is_refused_and_described(rule, words):
    for estimator in (nester(), cp.CTPM(**ROLES, maximize=cp.Effect("y"))):
        with pytest.raises(ValueError, match=f"no overlap.*{words}"):
            estimator.fit(logged(rule))


@pytest.mark.parametrize("propensity", [None, "p"])
def test_a_targeted_campaign_is_answered_for_those_who_had_a_chance(propensity):
    table = logged(lambda a, b: 0.5 * (a > 0) * (b > 0), rows=3_000)
    with pytest.warns(cp.CausalWarning, match="averages are for the other rows"):
        model = nester(propensity=propensity).fit(table)
    row, eligible = model.average_effect().iloc[0], table.p > 0
    assert abs(row.estimate - 1) < 2.5 * row.sd < 0.25
    assert row.n == pytest.approx(eligible.sum(), abs=25)
    assert model.effect(table).supported[~eligible].mean() < 0.01
    assert model.cross_fitted().score.mean() == pytest.approx(row.estimate)
    assert "no chance" in model.report().html


@pytest.mark.slow
def test_a_policy_claims_nothing_where_nobody_was_treated():
    table = logged(lambda a, b: 0.5 * (a > 0) * (b > 0), rows=3_000)
    with pytest.warns(cp.CausalWarning, match="no chance"):
        policy = cp.CTPM(**ROLES, maximize=cp.Effect("y"), propensity="p").fit(table)
    assert policy.recommend(table).treat[table.p == 0].mean() < 0.01
    everyone = {"all": pd.DataFrame({"treat": True}, table.index)}
    with pytest.warns(cp.CausalWarning, match="cannot support"):
        values = policy.evaluate(compare=everyone).xs("y", level="quantity")
    assert np.isinf(values.upper["all"])
    assert values.lower["learned"] < 0.25 < values.upper["learned"] < 0.4
    rivals = policy.evaluate(share=0.1).xs("y", level="quantity").loc[["best_constant", "random"]]
    assert rivals.supported.all()
    assert ((rivals.estimate - 0.1).abs() < 3 * rivals.sd).all()
    assert (rivals.sd < 0.03).all()


@pytest.mark.parametrize("slope", [2, 5])
def test_a_steep_but_smooth_propensity_leaves_nobody_out(slope):
    table = logged(lambda a, b: expit(slope * a), seed=slope)
    with pytest.warns(cp.CausalWarning, match="target='overlap' or target='treated'"):
        model = nester().fit(table)
    with warnings.catch_warnings(action="ignore"):
        assert model.average_effect().n.iloc[0] == len(table)
