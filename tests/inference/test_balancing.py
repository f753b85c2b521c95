"""Weights over doses and candidates, and users' own models."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import causal_ppl as cp
from causal_ppl.models import Add, Affine, Constant, Grammar

QUICK = Grammar(without=("exp", "kernel", "subset", "if"))


def dosed(seed, curve, rows=1_500):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    dose = np.exp(0.7 * x + rng.normal(size=rows))
    return pd.DataFrame({"x": x, "t": dose, "y": 2 * x + curve(dose) + rng.normal(size=rows)})


def nester(**settings):
    settings = {"covariates": ["x"], "grammar": QUICK, "progress": False} | settings
    return cp.NESTER(treatment="t", outcome="y", **settings)


def test_near_doses_are_covered_under_a_model_that_ignores_the_dose():
    blind = Add(Constant(), Affine(columns=["x"]))
    model, doses, errors = (
        nester(program=blind, control=1.0).fit(dosed(0, np.log)),
        [0.9, 1.1, 3],
        [],
    )
    for seed in range(1, 31):
        found = model.average_effect(dosed(seed, np.log), doses=doses)
        errors.append((found.estimate - np.log(doses)) / found.sd)
    assert (np.abs(errors) < 1.96).mean() > 0.88
    assert found.sd.iloc[1] < 0.5 * found.sd.iloc[2]


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0.0, 0.2])
def test_the_average_slope_is_a_lines_slope(slope, tmp_path):
    model = nester().fit(dosed(1, lambda dose: slope * dose))
    row = model.average_slope().loc["t"]
    assert abs(row.estimate - slope) < 2.5 * row.sd < 0.06
    assert (row.p_value < 0.01) == bool(slope)
    model.save(tmp_path / "model")
    assert cp.load(tmp_path / "model").average_slope().equals(model.average_slope())


@pytest.mark.slow
def test_a_plan_over_many_offers_and_a_dose_has_an_interval_that_covers():
    market, profit = (
        cp.datasets.make_market("smooth", 3_000),
        cp.Effect("revenue") - cp.Effect("cost"),
    )
    policy = cp.CTPM(**market.roles, maximize=profit, progress=False)
    policy.fit(market.log, candidates=market.candidates)
    errors = []
    for seed in range(1, 13):
        new = cp.datasets.make_market("smooth", 2_000, random_state=seed).log
        revenue, cost = market.effects(new, policy.recommend(new)).mean()
        row = policy.evaluate(new).loc["learned", "objective"]
        assert row.sd < 0.8
        errors.append((row.estimate - revenue + cost) / row.sd)
    assert np.sqrt(np.mean(np.square(errors))) < 1.3


def _waves(table):
    return np.column_stack([np.sin(40 * table[:, 0]), table[:, 1:]])


@pytest.fixture(scope="module")
def wavy():
    """A confounder too fine for the search, which a user happens to know."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=1_200)
    t = (rng.random(1_200) < expit(1.5 * np.sin(40 * x))) * 1
    return pd.DataFrame({"x": x, "t": t, "y": 2 * np.sin(40 * x) + t + rng.normal(size=1_200)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        {"outcome_model": make_pipeline(FunctionTransformer(_waves), LinearRegression())},
        {"propensity_model": make_pipeline(FunctionTransformer(_waves), LogisticRegression())},
    ],
)
def test_a_users_model_mends_what_ours_miss_and_is_not_saved(wavy, own, tmp_path):
    model = nester(**own).fit(wavy)
    row = model.average_effect().iloc[0]
    assert row.lower < 1 < row.upper < 1.5
    assert model.effect(wavy).estimate.mean() == pytest.approx(1, abs=0.3)
    model.save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.average_effect(), model.average_effect())
    pd.testing.assert_frame_equal(loaded.effect(wavy), model.effect(wavy))
    assert any("scores new rows without them" in note for note in loaded.notes_)
    policy = cp.CTPM(treatment="t", covariates=["x"], maximize=cp.Effect("y"), **own).fit(wavy)
    value = policy.evaluate().loc["everyone", "y"]
    assert value.lower < 1 < value.upper < 1.8
    assert not policy.overlap().flagged.any()


@pytest.mark.slow
def test_a_useless_model_gets_little_weight_and_a_wrong_kind_is_refused():
    table = dosed(2, np.log, 400)
    model = nester(outcome_model=DummyRegressor()).fit(table)
    assert re.search(r"weight of \d% in 'y'", " ".join(model.notes_))
    with pytest.raises(TypeError, match="instance of a scikit-learn model"):
        nester(outcome_model=DummyRegressor).fit(table)
    with pytest.raises(ValueError, match="needs treatment arms"):
        nester(propensity_model=LogisticRegression()).fit(table)


def test_the_report_says_when_the_programs_and_the_robust_average_disagree():
    rng = np.random.default_rng(3)
    x = rng.normal(size=1_000)
    t = (rng.random(1_000) < expit(x)) * 1
    table = pd.DataFrame({"x": x, "t": t, "y": x + t + rng.normal(size=1_000)})
    crude = nester(program=Add(Constant(), Affine(columns=["t"]))).fit(table)
    assert any("disagrees with the doubly robust" in text for text in crude.report().threats)
    assert not any("disagrees" in text for text in nester().fit(table).report().threats)
